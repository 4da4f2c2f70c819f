"""Bootstrap statistics and model selection."""
