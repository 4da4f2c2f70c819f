import random

import pyarrow as pa
import pytest

from capt_ray.data import external_sort
from capt_ray.storage.location import Location


@pytest.mark.parametrize("max_fan_in", [100, 3])
@pytest.mark.parametrize("alphabet", [b"a", b"ab", b"\x00a\xff"])
def test_merge_returns_every_row_once_sorted_in_bounded_ranges(tmp_path, monkeypatch, alphabet, max_fan_in):
    for name, value in (("PAGE_ROW_COUNT", 4), ("CHUNK_ROW_COUNT", 32), ("MAX_FAN_IN", max_fan_in)):
        monkeypatch.setattr(external_sort, name, value)
    for seed in range(10):
        rng = random.Random(seed)
        runs = []
        input_rows = []
        for run_index in range(7):
            keys = [bytes(rng.choices(alphabet, k=rng.randrange(5))) for _ in range(rng.choice([1, 4, 90]))]
            rows = [{"key": key, "id": f"{run_index}-{index}"} for index, key in enumerate(keys)]
            runs.append(
                external_sort.write_run(
                    pa.Table.from_pylist(rows), "key", Location.from_path(tmp_path / str(run_index))
                )
            )
            input_rows += rows
        ranges = [read_range().to_pylist() for read_range in external_sort.iterate_merged_ranges(runs, "key")]
        output_rows = [row for range_rows in ranges for row in range_rows]
        assert sorted(output_rows, key=str) == sorted(input_rows, key=str)
        assert max(map(len, ranges)) <= 32 + 4 * len(runs)
        if max_fan_in >= len(runs):
            assert [row["key"] for row in output_rows] == sorted(row["key"] for row in input_rows)
