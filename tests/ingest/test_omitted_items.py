from collections import Counter

import pyarrow as pa
import pytest

from capt_ray.config.options import PreparationOptions
from capt_ray.data.catalogue import get_titles_by_id, open_catalogue
from capt_ray.ingest.interactions import (
    MISSING_TITLE_REASON,
    add_omitted_items,
    build_history_rows,
    build_preference_log,
)

ITEMS = pa.table({"item_id": ["1", "3"], "title": ["Ran", "Léon"]})
LOG = pa.table({"time": [1, 2, 3], "item_id": ["1", "2", "3"], "title": ["Ran", "Ikiru", "LE\u0301ON"]})


@pytest.mark.parametrize("active", [None, [True, None], ["yes", ""], [1, 1], [None, None]])
@pytest.mark.parametrize(
    ("columns", "expected"),
    [(["item_id", "title"], ("2", "Ikiru")), (["item_id"], ("2", "")), (["title"], ("Ikiru", "Ikiru"))],
)
def test_an_omitted_item_becomes_inactive_with_its_title_from_the_log(active, columns, expected):
    items = add_omitted_items(
        ITEMS.append_column("active", [active]) if active else ITEMS, LOG.select(["time", *columns])
    )
    assert list(get_titles_by_id(items).items()) == [("1", "Ran"), ("3", "Léon"), expected]
    assert open_catalogue(items).inactive_ids.to_pylist() == [expected[0]]


def test_a_catalogue_that_has_none_of_the_logs_items_is_unchanged():
    assert add_omitted_items(ITEMS, LOG[1:2]) == ITEMS


@pytest.mark.parametrize(("task", "row_count"), [("recommend", 1), ("text", 0)])
def test_a_row_that_needs_a_missing_title_is_dropped(task, row_count, caplog):
    titles = {"1": "Ran", "2": "", "3": "Léon"}
    drop_counts = Counter()
    events = [("ann", item_id, int(item_id)) for item_id in titles]
    rows = list(build_history_rows(events, titles, PreparationOptions(task=task), drop_counts))
    assert [row["context"] for row in rows] == ["Ran"] * row_count
    assert drop_counts[MISSING_TITLE_REASON] == 2 - row_count
    assert f"{2 - row_count} rows are dropped because items '2' have no title" in caplog.text


def test_a_preference_event_of_an_omitted_item_is_kept_with_the_id_as_its_title():
    events = LOG.drop_columns("title").append_column("user_id", [["ann"] * 3]).append_column("label", [[1, 1, 0]])
    log = build_preference_log(
        events, add_omitted_items(ITEMS, events), PreparationOptions(least_events=1), None, Counter()
    )
    assert (log.rows["item_id"].to_pylist(), log.drop_counts) == (["1", "2", "3"], {})
    assert get_titles_by_id(log.items) == {"1": "Ran", "2": "2", "3": "Léon"}
    assert open_catalogue(log.items).inactive_ids.to_pylist() == ["2"]
    assert log.notes[-1].endswith("id as the title: '2'")
