"""The benchmark behind scripts/compare-peers."""


class BenchmarkError(Exception):
    """A failure whose message is all that the user needs."""
