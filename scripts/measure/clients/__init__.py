"""Finds out which TLS clients can connect under each built-in policy."""
