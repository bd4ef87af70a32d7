"""Builds and runs the fuzz targets."""
