import numpy as np
import pyarrow as pa

from capt_ray.data.columns import LOSS_COLUMNS
from capt_ray.data.loss_cache import LossCache, LossCacheWriter, compute_token_keys
from capt_ray.storage.location import Location


def test_the_cache_returns_exactly_the_added_losses_and_skips_a_truncated_file(tmp_path):
    generator, directory = np.random.default_rng(0), Location.from_path(tmp_path)
    keys = compute_token_keys([pa.chunked_array([[generator.bytes(9) for _ in range(3000)]])])
    assert any(len(key) < 16 for key in keys.tolist()), "no key ends in a zero byte, which numpy trims"
    losses, is_new = generator.random((2, 3000), np.float32), generator.random(3000) < 0.5
    with LossCacheWriter([], directory / "journal", directory / "complete", 3000, LOSS_COLUMNS) as writer:
        for indices in np.array_split(np.arange(3000), 7):
            writer.add_losses(keys[indices], losses[:, indices], is_new[indices])
    (tmp_path / "journal/truncated.parquet").write_bytes(next((tmp_path / "journal").iterdir()).read_bytes()[:-9])

    resumed_cache = LossCacheWriter([], directory / "journal", directory / "unused", 3000, LOSS_COLUMNS).cache
    np.testing.assert_array_equal(resumed_cache.get_losses(keys), np.where(is_new, losses, np.nan))
    complete_cache = LossCache.from_files([directory / "complete/part-00000.parquet"], LOSS_COLUMNS)
    np.testing.assert_array_equal(complete_cache.get_losses(keys), losses)


def test_keys_depend_on_the_boundary_between_columns():
    first, second = ([pa.chunked_array([[cell]]) for cell in cells] for cells in ((b"ab", b"c"), (b"a", b"bc")))
    assert compute_token_keys(first) != compute_token_keys(second)
