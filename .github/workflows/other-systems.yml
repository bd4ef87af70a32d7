# This workflow has never been run: the project has no GitHub repository yet. It passes actionlint.
# `scripts/measure/run other-systems` runs the same checks under Wine.
name: Windows and macOS

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  check:
    strategy:
      fail-fast: false
      matrix:
        system: [windows-2025, macos-15]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 60
    env:
      AWS_LC_SYS_PREBUILT_NASM: "1"
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: rustup toolchain install 1.95 --profile minimal --component clippy && rustup default 1.95
      - run: cargo clippy --locked -p qshield -p qshield-python -- -D warnings
      - run: cargo build --locked
      - run: python -m pip install ./python
      - run: python scripts/measure/other_systems/checks.py target/debug/qshield "$RUNNER_TEMP/checks"
