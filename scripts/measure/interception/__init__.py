"""Measures intercepting sidecars beside an explicit `connect` and `serve` pair."""
