"""Accepts a user's Ray dataset as rows, without importing Ray for any other input."""

import sys
from functools import partial

from capt_ray.data.rows import Rows


def materialize_ray_dataset(source: object, role: str) -> object:
    """Return `Rows` if `source` is a Ray dataset, and otherwise `source` itself."""
    ray_data = sys.modules.get("ray.data")
    if not (ray_data and isinstance(source, ray_data.Dataset)):
        return source
    import ray

    # Rows are read more than once, and a lazy dataset need not produce the same rows twice.
    return Rows.from_tables(role, [partial(ray.get, block) for block in source.materialize().to_arrow_refs()])
