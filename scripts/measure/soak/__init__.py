"""Holds a small fleet under load while everything around it changes."""
