"""The benchmark of `qshield scan`."""
