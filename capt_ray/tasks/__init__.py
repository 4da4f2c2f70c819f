"""Tasks define which tokens a model reads and how its outputs become a loss."""
