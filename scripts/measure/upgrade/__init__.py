"""Upgrades a running fleet from an earlier release, under load."""
