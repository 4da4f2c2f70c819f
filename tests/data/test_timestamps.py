import random
from datetime import UTC, date, datetime, timedelta, timezone

import pyarrow as pa
import pytest

from capt_ray import InputError
from capt_ray.data.timestamps import parse_times

rng = random.Random(0)
TIMESTAMPS = [datetime(2023, 11, 1, tzinfo=UTC) + timedelta(minutes=rng.randrange(300_000)) for _ in range(200)]
CET = timezone(timedelta(hours=1))


def parse_cells(cells, order="auto"):
    return parse_times(pa.chunked_array([cells]), order, "log").to_pylist()


@pytest.mark.parametrize(
    "date_format",
    [
        *("%Y-%m-%d %H:%M", "%Y-%m-%dT%H:%M:%S.%fZ", " %Y/%m/%d  %H:%M ", "%Y%m%d%H%M%S", "%Y-%m-%d %H:%M:%S UTC"),
        *("%d/%m/%Y %H:%M", "%-m/%-d/%Y %-I:%M %p", "%d.%m.%Y, %H:%M", "%d-%m-%y %H:%M", "%-m/%-d/%y %H:%M"),
        *("%d.%m.%Y %H.%M", "[%d/%b/%Y:%H:%M:%S +0000]", "%F %T +0000 UTC"),
        *("%B %-d, %Y %I:%M\u202f%p", "%d-%b-%y %H:%M", "%a, %d %b %Y %H:%M:%S GMT", "%a %m/%d/%Y %H:%M"),
    ],
)
def test_date_formats_are_parsed(date_format):
    assert parse_cells([time.strftime(date_format) for time in TIMESTAMPS]) == TIMESTAMPS


@pytest.mark.parametrize(
    "format_time",
    [
        lambda time: int(time.timestamp()),
        lambda time: time.timestamp() * 1000,
        lambda time: str(int(time.timestamp()) * 1000 ** (time.day % 3)),
        lambda time: f"{int(time.timestamp()):,}",
        lambda time: time.astimezone(CET),
        lambda time: time.astimezone(CET).isoformat(),
        lambda time: time.astimezone(CET).strftime("%a %b %d %Y %H:%M:%S GMT%z (Central European Time)"),
        lambda time: (time - timedelta(hours=8)).strftime("%a %b %d %H:%M:%S PST %Y"),
        lambda time: (time - timedelta(hours=5)).strftime("%m/%d/%Y %I:%M %p EST"),
        lambda time: time.strftime(["%F %T", "%d/%m/%Y %R", "%-d %B %Y %R", "%b %-d, %Y %R"][time.minute % 4]),
    ],
)
def test_epoch_units_time_zones_and_mixed_formats_are_parsed(format_time):
    assert parse_cells(list(map(format_time, TIMESTAMPS))) == TIMESTAMPS


def test_dates_empty_cells_and_counters_are_parsed():
    day = datetime(2024, 3, 5, tzinfo=UTC)
    assert parse_cells([date(2024, 3, 5)]) == parse_cells([20240305]) == parse_cells(["5th of March 2024"]) == [day]
    assert parse_cells(["", None, "2024-03-05"]) == [None, None, day]
    assert parse_cells(["N/A", "0", "2024030500"]) == [None, None, day]
    assert parse_cells(["05032024", "13032024"])[:1] == [day]
    assert parse_cells([3052024], "mdy") == parse_cells(["050324"], "dmy") == [day]
    assert parse_cells(["10", "9", "45356.5"]) == [10, 9, 45356.5]
    for cell, order in [("05/03/2024", "dmy"), ("03/05/2024", "mdy"), ("24/03/05", "ymd")]:
        assert parse_cells([cell], order) == [day]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["01/01/2024", "01/02/2024"], r"01/02/2024 could be 2024-02-01 \(dmy\) or 2024-01-02 \(mdy\).*--date-order"),
        (["31.03", "01.04"], "row 1: '31.03' is not a time"),
        (["12.2023", "01.2024"], "row 1: '12.2023' is not a time"),
        (["13/01/2024", "01/14/2024"], "01/14/2024 is not dmy and 13/01/2024 is not mdy"),
        *(
            (["2024-03-05", cell], f"row 2: '{cell}' is not a time")
            for cell in (
                "now",
                "10:30",
                "March 5",
                "5 mars 2024",
                "2024-02-30",
                "45356",
                "2024-03-05 10:00 XYZ",
            )
        ),
    ],
)
def test_ambiguous_and_invalid_times_are_reported_by_value(cells, message):
    with pytest.raises(InputError, match=message):
        parse_cells(cells)
