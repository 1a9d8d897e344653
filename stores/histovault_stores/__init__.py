"""Zarr feature sets, and other tools' formats in and out."""
