# This workflow has never been run: the project has no GitHub repository yet. It passes actionlint.
# docs/how-to/make-a-release.md says what it needs.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  other-systems:
    uses: ./.github/workflows/other-systems.yml

  build:
    needs: other-systems
    runs-on: ubuntu-24.04
    # Debian 12, whose glibc is then the oldest that the package and the wheel run on.
    container: rust:1.95-bookworm
    environment: release
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: azure/setup-helm@v4
      - run: |
          apt-get update
          apt-get upgrade -y
          apt-get install -y --no-install-recommends dpkg-dev nftables netbase ca-certificates python3-venv
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - shell: bash
        env:
          KEY: ${{ secrets.RELEASE_KEY }}
        run: |
          (umask 077 && printenv KEY >"$RUNNER_TEMP/release.key")
          env -u KEY scripts/packaging/release "$GITHUB_REF_NAME" "$RUNNER_TEMP/release.key"
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: target/dist
          if-no-files-found: error

  draft:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          name: dist
      - env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" ./* --repo "$GITHUB_REPOSITORY" --draft --verify-tag --notes "See CHANGELOG.md."
