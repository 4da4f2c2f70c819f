"""Conversion of raw logs and public datasets into phases."""
