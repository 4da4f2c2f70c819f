"""The chronological order of rows."""

import logging
from collections.abc import Sequence

import numpy as np

from capt_ray.data.columns import find_column_name
from capt_ray.data.rows import Rows
from capt_ray.errors import InputError

logger = logging.getLogger(__name__)


class RowOrderError(InputError):
    """The time column cannot be parsed."""


def compute_row_ages(row_sets: Sequence[Rows]) -> np.ndarray:
    """Return, for each row, the fraction of all rows that are newer.

    `row_sets` are ordered oldest first. Within a set, rows with equal timestamps have equal ages.
    """
    # The sets are parsed together because the dates of one can disambiguate the date order of another.
    return _rank_timestamps(row_sets, _read_timestamps(Rows.from_datasets(row_sets)))


def compute_ages_or_ties(row_sets: Sequence[Rows]) -> np.ndarray:
    """Like `compute_row_ages`, but the rows of each set have equal ages if their times cannot be parsed."""
    try:
        return compute_row_ages(row_sets)
    except RowOrderError as error:
        logger.warning("%s\nThe rows are treated as equally recent.", error)
        return _rank_timestamps(row_sets, np.zeros(sum(rows.count for rows in row_sets)))


def _rank_timestamps(row_sets: Sequence[Rows], timestamps: np.ndarray) -> np.ndarray:
    ranks = []
    preceding_count = 0
    for rows in row_sets:
        set_timestamps = timestamps[preceding_count : preceding_count + rows.count]
        _, inverse, counts = np.unique(set_timestamps, return_inverse=True, return_counts=True)
        ranks.append(preceding_count + (counts.cumsum() - counts / 2)[inverse])
        preceding_count += rows.count
    return 1 - np.concatenate(ranks) / preceding_count


def _read_timestamps(rows: Rows) -> np.ndarray:
    """Return each row's time as a number. Missing values become the median; without a time column, all are 0."""
    if not (column_name := find_column_name("time", rows.columns)):
        return np.zeros(rows.count)
    from capt_ray.data.timestamps import parse_times, to_numeric_times  # imports pandas, which is slow

    try:
        rows.validate_scalar_columns(column_name)
        # The commands that order rows have no --date-order flag to suggest.
        times = parse_times(rows.read_table([column_name])[column_name], "auto", rows.name, date_order_flag=None)
    except InputError as error:
        raise RowOrderError(str(error)) from None
    timestamps = np.array(to_numeric_times(times), np.float64)
    valid_timestamps = timestamps[~np.isnan(timestamps)]
    return np.nan_to_num(timestamps, nan=np.median(valid_timestamps) if len(valid_timestamps) else 0)
