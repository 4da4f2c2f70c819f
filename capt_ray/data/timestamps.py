"""Parses a time column of dates in common formats, Unix timestamps or counters."""

import re
import warnings
from datetime import UTC, datetime
from typing import Any

import dateutil.parser
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from capt_ray.data.columns import normalize_ids
from capt_ray.errors import InputError

TIMESTAMP_TYPE = pa.timestamp("us", "UTC")
NUMBER = r"[+-]?\d+(?:\.\d*)?(?:[eE][+-]?\d+)?"
COMPACT_DATE = r"(?:19|20)\d\d(?:0[1-9]|1[0-2])[0-3]\d(?:[0-2]\d[0-5]\d(?:[0-5]\d)?)?"
PARTIAL_DATE = r"[0-3]?\d\.(?:0[1-9]|1[0-2]|(?:19|20)\d\d)"
MISSING_VALUES = pa.array(["null", "none", "nan", "nat", "na", "n/a", "#n/a", r"\n", "-"])
SHORT_DATE = r"^(?:[A-Za-z]+,? )?(\d{1,2})[-/.] ?(\d{1,2})[-/.] ?(\d{4}|\d\d)(?:$|[T ,]+(.*))"
# A Unix timestamp in 1973. Smaller numbers are counters, or days since another epoch.
MIN_UNIX_SECONDS = 1e8
UTC_OFFSET_HOURS = {
    "UTC": 0,
    "GMT": 0,
    "Z": 0,
    "CET": 1,
    "CEST": 2,
    "EST": -5,
    "EDT": -4,
    "CST": -6,
    "CDT": -5,
    "MST": -7,
}
UTC_OFFSET_HOURS |= {"MDT": -6, "PST": -8, "PDT": -7}
# Each guessed format is applied to all unparsed values, which is much faster than parsing them individually.
MAX_FORMAT_GUESSES = 8


def parse_times(
    column: pa.ChunkedArray, date_order: str, source: str, date_order_flag: str | None = "--date-order"
) -> pa.ChunkedArray:
    """Return `column` as UTC timestamps, or as numbers if it contains counters. Empty cells are null.

    A date without a time zone is in UTC. The error for an ambiguous date suggests `date_order_flag`, unless it is None.
    """
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        return column.cast(TIMESTAMP_TYPE, safe=False)
    cells = normalize_ids(column)
    is_missing = pc.is_in(pc.utf8_lower(cells), MISSING_VALUES)
    if pc.any(pc.match_substring_regex(cells, r"^\d{9}")).as_py():  # 0 and -1 are placeholders among Unix timestamps
        is_missing = pc.or_(is_missing, pc.is_in(cells, pa.array(["0", "-1"])))
    cells = pc.if_else(is_missing, None, cells)
    unique_cells = cells.drop_null().unique()
    text = unique_cells.to_pandas().astype("str").str.replace(r"[\s\x{a0}\x{202f}]+", " ", regex=True)
    text = text.mask(text.str.fullmatch(r"\d{1,3}(?:,\d{3})+"), text.str.replace(",", ""))
    text = text.str.replace(r"^(20\d\d(?:0[1-9]|1[0-2])[0-3]\d[0-2]\d)$", r"\g<1>00", regex=True)  # YYYYMMDDHH
    text = _insert_separators(text, date_order)
    is_number = text.str.fullmatch(NUMBER) & ~text.str.fullmatch(PARTIAL_DATE).all()
    numbers = text.where(is_number & ~text.str.fullmatch(COMPACT_DATE)).astype(float)
    if date_order == "auto" and is_number.all() and (numbers < MIN_UNIX_SECONDS).any():
        return pc.take(pa.array(text.astype(float)), pc.index_in(cells, unique_cells))
    dates = _rewrite_short_dates(text[numbers.isna()], date_order, source, date_order_flag)
    timestamps = _parse_unix_timestamps(numbers).fillna(_parse_dates(dates))
    if timestamps.isna().any():
        value = unique_cells[int(timestamps.isna().argmax())]
        row_number = pc.index(cells, value).as_py() + 1
        raise InputError(
            f"{source}, row {row_number:,}: {value.as_py()!r:.60} is not a time in a supported format, "
            "such as 2024-03-05 14:30"
        )
    return pc.take(pa.array(timestamps).cast(TIMESTAMP_TYPE, safe=False), pc.index_in(cells, unique_cells))


def _insert_separators(text: pd.Series, date_order: str) -> pd.Series:
    """Insert slashes into dates such as 05032024 or 5032024, and into 050324 if `date_order` is not "auto"."""
    is_year_last = text.str.fullmatch(r"[0-3]?\d[0-3]\d(?:19|20)\d\d").all()
    if is_year_last and (date_order in ("dmy", "mdy") or not text.str.fullmatch(COMPACT_DATE).all()):
        return text.str.replace(r"^(\d\d?)(\d\d)(\d{4})$", r"\1/\2/\3", regex=True)
    return text if date_order == "auto" else text.str.replace(r"^(\d\d?)(\d\d)(\d\d)$", r"\1/\2/\3", regex=True)


def to_numeric_times(times: pa.ChunkedArray) -> list[Any]:
    """Return the result of `parse_times` as Python numbers (microseconds for timestamps) or None."""
    return list((times.cast(pa.int64()) if pa.types.is_timestamp(times.type) else times).to_pylist())


def _parse_unix_timestamps(numbers: pd.Series) -> pd.Series:
    """Convert Unix timestamps, inferring each one's unit (s, ms, us or ns) from its magnitude."""
    numbers = numbers.where(numbers.between(MIN_UNIX_SECONDS, 1e19))
    microseconds = numbers * 1000.0 ** (2 - np.searchsorted([1e11, 1e14, 1e17], numbers, side="right"))
    return pd.Series(microseconds.round().to_numpy().astype("datetime64[us]"), numbers.index).dt.tz_localize(UTC)


def _rewrite_short_dates(text: pd.Series, date_order: str, source: str, date_order_flag: str | None) -> pd.Series:
    """Rewrite dates such as 5/3/2024 as YYYY-MM-DD, using the only date order that is valid for all of them."""
    fields = text[text.str.match(SHORT_DATE)].str.extract(SHORT_DATE)
    if fields.empty:
        return text
    dates = fields[0] + "/" + fields[1] + "/" + fields[2]
    unique_dates = dates.unique()
    orders = ("dmy", "mdy", "ymd") if date_order == "auto" else (date_order,)
    dates_by_order = {order: [_to_iso_date(date, order) for date in unique_dates] for order in orders}
    valid = {order: iso_dates for order, iso_dates in dates_by_order.items() if all(iso_dates)}
    if not valid:
        mismatches = [f"{unique_dates[dates_by_order[order].index('')]} is not {order}" for order in orders[:2]]
        raise InputError(f"{source}: no single date order is valid for all dates; {' and '.join(mismatches)}")

    # With a two-digit year, most dates are valid in several orders. Prefer those that give no future year.
    next_year = f"{datetime.now(UTC).year + 1}"
    plausible = {order: iso_dates for order, iso_dates in valid.items() if max(iso_dates) < next_year} or valid
    resolved_dates, *alternatives = plausible.values()
    for alternative in alternatives:
        for index, date in enumerate(alternative):
            if date != resolved_dates[index]:
                meanings = " or ".join(f"{iso_dates[index]} ({order})" for order, iso_dates in plausible.items())
                hint = f"; specify the order with {date_order_flag}" if date_order_flag else ""
                raise InputError(f"{source}: {unique_dates[index]} could be {meanings}{hint}")
    time_of_day = fields[3].fillna("").str.replace(r"^(\d\d?)\.(\d\d)$", r"\1:\2", regex=True)
    rewritten = dates.map(dict(zip(unique_dates, resolved_dates, strict=True))) + " " + time_of_day
    return rewritten.str.strip().reindex(text.index).fillna(text)


def _to_iso_date(date: str, order: str) -> str:
    """Return the slash-separated `date` as YYYY-MM-DD, or "" if it is invalid in `order`."""
    year_format = "%Y" if len(date.split("/")[order.index("y")]) == 4 else "%y"
    date_format = "/".join(year_format if field == "y" else f"%{field}" for field in order)
    try:
        return f"{datetime.strptime(date, date_format):%F}"
    except ValueError:
        return ""


def _parse_dates(text: pd.Series) -> pd.Series:
    # JavaScript's time zone format. dateutil would parse GMT+0100 with the opposite sign.
    text = text.str.replace(r" ?(?:GMT|UTC)([+-]\d)", r" \1", regex=True).str.replace(r" \(.*\)$", "", regex=True)
    text = text.str.replace(r"^\[?(\d+/[A-Za-z]{3}/\d{4}):([^]]*)\]?$", r"\1 \2", regex=True)  # Common Log Format
    text = text.str.replace(r"([+-]\d{4}) [A-Z]+$", r"\1", regex=True)
    for zone, hours in UTC_OFFSET_HOURS.items():
        text = text.str.replace(rf" {zone}\b", f" {hours:+03}00", regex=True)
    text = text[text.str.contains(r"\d") & ~text.str.fullmatch(PARTIAL_DATE)]  # pandas accepts "now" and "today"
    timestamps = pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce").dt.as_unit("us")
    for _ in range(MAX_FORMAT_GUESSES):
        if (unparsed := text[timestamps.isna()]).empty:
            break
        if pd.isna(first_timestamp := _parse_date(unparsed.iloc[0])):
            return timestamps
        with warnings.catch_warnings(action="ignore"):
            date_format = guess_datetime_format(unparsed.iloc[0])
        if date_format and "%Z" not in date_format:
            parsed_timestamps = pd.to_datetime(unparsed, format=date_format, utc=True, errors="coerce").dt.as_unit("us")
            timestamps = (
                timestamps.fillna(parsed_timestamps) if parsed_timestamps.iloc[0] == first_timestamp else timestamps
            )
        timestamps[unparsed.index[0]] = first_timestamp
    return timestamps.fillna(pd.to_datetime(text[timestamps.isna()].map(_parse_date), utc=True).dt.as_unit("us"))


def _parse_date(text: str) -> datetime | None:
    def get_utc_offset(zone: str | None, seconds: int | None) -> int:
        if zone and seconds is None:
            raise ValueError("an unknown zone, which dateutil would ignore")
        return seconds or 0

    # Without a leading year or a month name, the date order is ambiguous.
    if not re.search(r"^\D*\d{4}|[A-Za-z]{3}", text):
        return None
    try:
        timestamp = dateutil.parser.parse(text, default=datetime(1, 1, 1), tzinfos=get_utc_offset)
        return timestamp.astimezone(UTC) if timestamp.year > 1800 else None
    except (ValueError, OverflowError):
        return None
