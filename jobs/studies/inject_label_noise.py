"""Copies one prepared phase with injected label noise, to measure its effect on an update."""

import argparse
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from capt_ray.data.discovery import SPLITS


def inject_label_noise(rows: pa.Table, noise_rate: float, item_ids: pa.ChunkedArray) -> pa.Table:
    """Replace the labels of a fraction `noise_rate` of `rows` by random items, flagged in the column `spoilt`."""
    rng = np.random.default_rng(0)
    is_noisy = rng.permutation(len(rows)) < noise_rate * len(rows)
    labels = np.where(is_noisy, rng.choice(item_ids.to_numpy(), len(rows)), rows["item_id"].to_numpy())
    return rows.drop_columns("item_id").append_column("item_id", pa.array(labels)).append_column("spoilt", [is_noisy])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("phase", type=Path, help="a directory such as data/redial/phase-1")
    parser.add_argument("out", type=Path)
    for split in SPLITS[:2]:
        parser.add_argument(f"--{split}", type=float, default=0, help=f"fraction of {split} labels to replace")
    arguments = parser.parse_args()
    item_ids = pq.read_table(arguments.phase.parent / "items.parquet")["item_id"]
    arguments.out.mkdir(parents=True, exist_ok=True)
    for split in SPLITS:
        rows = pq.read_table(arguments.phase / f"{split}.parquet")
        noisy_rows = inject_label_noise(rows, getattr(arguments, split, 0), item_ids)
        pq.write_table(noisy_rows, arguments.out / f"{split}.parquet")


if __name__ == "__main__":
    main()
