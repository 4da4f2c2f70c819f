"""Cached operations on opened inputs, from which the pipelines are composed."""
