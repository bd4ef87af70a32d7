"""The benchmark of the library."""
