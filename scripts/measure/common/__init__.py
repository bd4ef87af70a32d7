"""What the measurements share."""

from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[3]


class BenchmarkError(Exception):
    """A failure whose message is all that the user needs."""
