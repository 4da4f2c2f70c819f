import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import capt_ray
from capt_ray.errors import InputError

RATINGS = [
    (f"u{user}", f"Film {item}", 1 + (user + item) % 5, f"2024-0{1 + item}-{10 + user}")
    for user in range(6)
    for item in range(4)
]
COLUMNS = "user_id=Who,title=Film,rating=Stars,time=When"


def prepare_ratings(tmp_path, ratings=RATINGS, **overrides):
    columns = [list(map(str, values)) for values in zip(*ratings, strict=True)]
    table = pa.table(columns, names=["Who", "Film", "Stars", "When"])
    options = {"task": "preference", "columns": COLUMNS, "like": 4, "least_events": 3, "phases": 2} | overrides
    return capt_ray.prepare("table", table, tmp_path / "out", **options)


def test_ratings_become_labelled_events(tmp_path):
    extra_ratings = [
        RATINGS[0],
        ("u0", "Film 0", 5, "2024-08-01"),
        ("rare", "Film 0", 5, "2024-08-02"),
        ("u1", "Film 9", "N/A", "2024-08-03"),
    ]
    result = prepare_ratings(tmp_path, extra_ratings + RATINGS[::-1], phases="2024-03-01")
    assert (result["task"], result["rows"], list(result["left_out"].values())) == ("preference", 24, [1, 1, 1, 1])
    assert [(phase["from"], phase["to"]) for phase in result["phases"]] == [
        ("2024-01-10", "2024-02-15"),
        ("2024-03-10", "2024-04-15"),
    ]
    events = pq.read_table(tmp_path / "out/events.parquet").to_pylist()
    expected = {(user_id, title): stars >= 4 for user_id, title, stars, _ in RATINGS}
    assert {(event["user_id"], event["title"]): event["label"] for event in events} == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"like": None}, "the ratings range from 1 to 5"),
        ({"like": 8}, "no event is a like"),
        ({"least_events": 20}, "fewer than 20 events"),
        ({"task": "auto"}, "require --task preference"),
        ({"columns": "user_id=Who,title=Film,time=When"}, "no column rating or label"),
        ({"phases": "2030-01-01"}, "the rows span 2024-01-10 to 2024-04-15"),
    ],
)
def test_invalid_preference_options_are_rejected(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        prepare_ratings(tmp_path, **options)


@pytest.mark.parametrize(
    ("columns", "extension", "ticks_per_second"),
    [
        (("reviewerID", "asin", "overall", "unixReviewTime"), "json", 1),
        (("user_id", "parent_asin", "rating", "timestamp"), "jsonl", 1000),
    ],
)
def test_both_releases_of_amazon_reviews(tmp_path, columns, extension, ticks_per_second):
    reviews = [
        dict(
            zip(columns, (user, f"0{film[-1]}", float(stars), (1_600_000_000 + index) * ticks_per_second), strict=True)
        )
        | {"title": "Wow"}
        for index, (user, film, stars, _) in enumerate(RATINGS)
    ]
    products = [
        {columns[1]: f"0{item}", "title": f"Tom &amp; {item}", "rank": [] if item else "1"} for item in range(3)
    ]
    (tmp_path / "raw").mkdir()
    for name, records in (("Movies", reviews), ("meta_Movies", products)):
        (tmp_path / f"raw/{name}.{extension}.gz").write_bytes(
            gzip.compress("\n".join(map(json.dumps, records)).encode())
        )
    result = capt_ray.prepare("amazon", tmp_path / "raw", tmp_path / "out", task="preference", least_events=2, phases=1)
    events = pq.read_table(tmp_path / "out/events.parquet").to_pydict()
    assert (result["rows"], result["phases"][0]["from"]) == (18, "2020-09-13")
    assert (events["item_id"][:2], events["title"][0], sum(events["label"])) == (["00", "01"], "Tom & 0", 3)
