"""Adds tokenized examples to a table of rows, as private columns in addition to the user's columns."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from capt_ray.tasks.examples import Encoder, to_arrow

PRIVATE_PREFIX = "__capt_ray_"
# A row's conversation or user, as an index. Unlike a private column, it is returned with a block's results.
GROUP_COLUMN = "__group"
_ENCODER_ERROR_COLUMN = PRIVATE_PREFIX + "reason"


def get_example_column_name(encoders: Sequence[Encoder], model_index: int) -> str:
    """Models that share an encoder share its column."""
    return f"{PRIVATE_PREFIX}encoded_{encoders.index(encoders[model_index])}"


def tokenize_table(table: pa.Table, encoders: Sequence[Encoder]) -> pa.Table:
    """Add a column of examples per distinct encoder, and sort by tokens so that common prefixes are adjacent."""
    encoder_by_column = {get_example_column_name(encoders, index): encoder for index, encoder in enumerate(encoders)}
    columns = {name: to_arrow(encoder(table)) for name, encoder in encoder_by_column.items()}
    for name, column in columns.items():
        table = table.append_column(name, column)
    skip_reasons = pc.coalesce(*(column.field("reason") for column in columns.values()))
    table = table.append_column(_ENCODER_ERROR_COLUMN, skip_reasons)
    return table.take(pc.sort_indices(columns[get_example_column_name(encoders, 0)].field("tokens")))


def drop_private_columns(block: pa.Table) -> pa.Table:
    return block.select([name for name in block.column_names if not name.startswith(PRIVATE_PREFIX)])


def split_valid_rows(block: pa.Table) -> tuple[pa.Table, pa.Table, list[str]]:
    """Return the rows that every encoder accepted, the other rows without private columns, and their skip reasons."""
    valid_rows = block.filter(block[_ENCODER_ERROR_COLUMN].is_null())
    invalid_rows = block.filter(block[_ENCODER_ERROR_COLUMN].is_valid())
    return valid_rows, drop_private_columns(invalid_rows), invalid_rows[_ENCODER_ERROR_COLUMN].to_pylist()
