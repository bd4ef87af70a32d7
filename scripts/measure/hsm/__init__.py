"""Handshakes with a key on a PKCS#11 token."""
