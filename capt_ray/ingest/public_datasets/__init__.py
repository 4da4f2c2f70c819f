"""The public dataset formats of `prepare`.

Each format is a module that defines `FILE_PATTERNS` and `convert_dataset`, which returns an `InteractionLog`.
"""

FORMATS = ("redial", "reddit", "inspired", "movietweetings", "movielens", "amazon")
