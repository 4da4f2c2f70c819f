import numpy as np
import pyarrow as pa
import pytest

from capt_ray.data.recency import compute_row_ages
from capt_ray.data.rows import open_rows
from capt_ray.errors import InputError
from capt_ray.tasks.recommend.calibration import compute_decayed_counts, compute_logit_offsets


def compute_ages(*column_sets):
    return compute_row_ages([open_rows(pa.table(columns), "rows") for columns in column_sets]).tolist()


def test_row_ages_depend_on_timestamps_and_not_on_their_format_or_row_order():
    newer_set = {"item_id": ["a"]}
    expected = pytest.approx([0.3, 0.8, 0.8, 0.5, 0.1])
    assert compute_ages({"time": [9, 1, 1, 5]}, newer_set) == expected
    assert compute_ages({"TIME": [9, 1, 1, 5]}, newer_set) == expected
    assert compute_ages({"time": ["1 Feb 2024", "13/01/2024", "2024-01-13", "Jan 20, 2024"]}, newer_set) == expected
    assert compute_ages({"item_id": list("abcd")}, newer_set) == pytest.approx([0.6] * 4 + [0.1])
    ages = compute_ages({"time": ["13/01/2024"]}, {"time": ["02/02/2024", "01/02/2024"]})
    assert ages == pytest.approx([5 / 6, 1 / 6, 0.5])


def test_ambiguous_date_is_rejected_without_suggesting_an_option_of_prepare():
    with pytest.raises(InputError, match="could be") as error_info:
        compute_ages({"time": ["01/02/2024"]})
    assert "--date-order" not in str(error_info.value)


def test_calibration_matches_the_item_distribution_of_the_newest_rows():
    rng = np.random.default_rng(0)
    old_distribution = [0.5, 0.3, 0.2]
    new_distribution = [0.2, 0.3, 0.5]
    items = np.r_[rng.choice(3, 50_000, p=old_distribution), rng.choice(3, 50_000, p=new_distribution)]
    counts = compute_decayed_counts(items, np.linspace(1, 0, len(items)), 3)
    probabilities = np.array([0.6, 0.2, 0.2])
    calibrated = probabilities * np.exp(compute_logit_offsets(counts, probabilities, noise_floor=0))
    np.testing.assert_allclose(calibrated / calibrated.sum(), new_distribution, atol=0.015)


def test_few_labels_give_small_offsets():
    counts = compute_decayed_counts(np.arange(5), np.zeros(5), 1000)
    assert abs(compute_logit_offsets(counts, np.full(1000, 1e-3), noise_floor=0)).max() < 0.7


def test_probabilities_below_the_noise_floor_give_small_offsets():
    # 200 items are equally frequent. The model is confident on each of 100 contexts, which cover half of the items.
    items = np.arange(200_000) % 200
    counts = compute_decayed_counts(items, np.zeros(len(items)), 200)
    probabilities = np.r_[np.full(100, 0.01), np.full(100, 1e-9)]
    assert abs(compute_logit_offsets(counts, probabilities, noise_floor=0.01)).max() < 1
