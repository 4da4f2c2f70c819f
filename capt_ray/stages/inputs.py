"""Opens the rows, catalogue and history that a user passes to a command."""

from collections.abc import Collection

from capt_ray.data.catalogue import Catalogue, open_catalogue
from capt_ray.data.events import History
from capt_ray.data.files import ReadOptions
from capt_ray.data.rows import Rows, open_rows
from capt_ray.runtime.materialization import materialize_ray_dataset


def open_input_rows(
    source: object, role: str, headers: Collection[str] = (), options: ReadOptions | None = None
) -> Rows:
    return open_rows(materialize_ray_dataset(source, role), role, headers, options)


def open_unique_rows(source: object, role: str) -> Rows:
    """Open rows, and validate that the values of their `id` column, if any, are unique."""
    rows = open_input_rows(source, role)
    if "id" in rows.columns:
        rows.validate_scalar_columns("id")
        rows.validate_unique_column("id")
    return rows


def open_input_catalogue(source: object) -> Catalogue | None:
    return open_catalogue(materialize_ray_dataset(source, "items"))


def open_input_history(source: object) -> History | Rows | None:
    return source if isinstance(source, History | None) else open_input_rows(source, "history")
