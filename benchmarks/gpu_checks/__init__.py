"""Checks that need a GPU, in three groups. They run offline, on random models with the shapes of real ones."""
