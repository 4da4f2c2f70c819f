"""The metrics of each holdout row, which training stores with a model so that models can be compared in pairs."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from capt_ray.evaluation.statistics import GroupedMetricSums
from capt_ray.storage.location import Location

HOLDOUT_FILE = "holdout.parquet"
STALE_HOLDOUT_FILE = "holdout-stale.parquet"


def write_holdout_metrics(
    directory: Location, groups: np.ndarray, row_metrics: Mapping[str, np.ndarray], file_name: str = HOLDOUT_FILE
) -> None:
    with (directory / file_name).create() as sink:
        pq.write_table(pa.table({"group": groups, **row_metrics}), sink)


def read_holdout_sums(directory: Location, file_name: str = HOLDOUT_FILE) -> GroupedMetricSums:
    file = directory / file_name
    table = pq.read_table(file.path, filesystem=file.filesystem)
    columns = {name: table[name].to_numpy() for name in table.column_names}
    sums = GroupedMetricSums()
    sums.add(columns.pop("group"), columns)
    return sums
