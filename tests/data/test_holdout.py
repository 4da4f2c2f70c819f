import numpy as np
import pyarrow as pa
import pytest

from capt_ray.data.holdout import split_holdout
from capt_ray.data.rows import open_rows
from capt_ray.errors import InputError


def make_table(group_ids, first_time=0, column="user_id"):
    times = first_time + np.arange(len(group_ids))
    return pa.table({"time": times, column: list(map(str, group_ids)), "context": [f"{time}." for time in times]})


def split_tables(train, validation, fraction=None, uses_memory=False):
    """Return the sets of times in train, recent, holdout and full_holdout."""
    split = split_holdout(open_rows(train, "train"), open_rows(validation, "val"), fraction, uses_memory)
    return [set(rows.read_table()["time"].to_pylist()) for rows in split]


@pytest.mark.parametrize(
    ("group_count", "fraction", "uses_memory", "expected_sizes"),
    [
        (500, None, False, (400, 100, 100)),
        (100, None, False, (70, 30, 30)),
        (24, None, False, (12, 12, 12)),
        (100, 0.6, False, (40, 60, 60)),
        (100, 0.01, False, (90, 10, 10)),
        (100, 1, False, (1, 99, 99)),
        (100, None, True, (50, 50, 100)),
        (100, 0.6, True, (40, 60, 60)),
        (9000, None, True, (4904, 4096, 4096)),
    ],
)
def test_holdout_size(group_count, fraction, uses_memory, expected_sizes):
    validation = make_table(range(group_count), first_time=100)
    train, recent, holdout, full_holdout = split_tables(make_table(range(100)), validation, fraction, uses_memory)
    assert (len(train), len(recent), len(holdout), len(full_holdout)) == (100, *expected_sizes)
    assert not recent & holdout


@pytest.mark.parametrize("uses_memory", [False, True])
def test_one_validation_user_is_joined_by_the_newest_training_users(uses_memory):
    train_table, validation = make_table(np.arange(1000) // 5), make_table(["heavy"] * 50, first_time=1000)
    train, recent, disjoint_holdout, holdout = split_tables(train_table, validation, uses_memory=uses_memory)
    # The last row of a user is enough to count that user.
    assert holdout == (set(range(859, 1050)) if uses_memory else set(range(954, 1000)))
    assert train == set(range(1000)) - holdout
    assert (len(recent), disjoint_holdout) == (50, holdout - recent)
    assert split_tables(train_table[::-1], validation[::-1], None, uses_memory) == [
        train,
        recent,
        disjoint_holdout,
        holdout,
    ]


@pytest.mark.parametrize("seed", range(5))
def test_widening_keeps_conversations_whole_and_most_training_rows(seed):
    conversation_ids = np.random.default_rng(seed).integers(40, size=300)
    train_table = make_table(conversation_ids, column="conversation_id")
    train, _, _, holdout = split_tables(train_table, make_table("ab", 300, "conversation_id"), uses_memory=True)
    added_rows = list(holdout - {300, 301})
    assert 70 < len(added_rows) <= 90
    assert not set(conversation_ids[added_rows]) & set(conversation_ids[list(train)])


def test_a_log_with_one_recent_user_is_rejected():
    with pytest.raises(InputError, match=r"at least 2 users or conversations.*give 1"):
        split_tables(make_table(["a"] * 10 + ["b"] * 90), make_table(["b"] * 10, first_time=100))
