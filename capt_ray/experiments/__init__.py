"""Sweeps and studies on Ray Tune."""
