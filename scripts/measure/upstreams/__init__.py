"""Measures how many requests a failing upstream, DNS server or link affects."""
