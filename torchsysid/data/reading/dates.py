"""Dates and clock times, from text to instants."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import repeat

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from torchsysid.errors import DataError

PIECE = 1 << 17  # stamps that one thread converts at once

_STAMP = (
    r"^\s*(?P<day>[^:]*?)(?:(?:^|T|,?\s+)(?P<hour>\d+):(?P<minute>[0-5]\d)"
    r"(?::(?P<second>[0-5]\d)(?:[.,](?P<fraction>\d+))?)?\s*(?P<half>[AaPp][Mm])?"
    r"\s*(?P<zone>Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)?)?\s*$"
)
_ORDERS = ("%Y-%m-%d", "%d-%m-%Y", "%m-%d-%Y", "%d-%m-%y", "%m-%d-%y", "%y-%m-%d")
_DAYS = (
    *(order.replace("-", mark) for mark in "-/." for order in _ORDERS),
    *("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y"),
)


def readings(stamps: pd.Series, time_format: str | None) -> dict[str, pd.Series]:
    """Every way to read a column without missing cells, keyed by the format of its dates.

    There are several where day and month can change places. Stamps with a UTC offset come
    back aware of it.
    """
    if stamps.dtype.kind == "M":
        return {"": stamps}
    if stamps.dtype.kind == "m":
        return {"": stamps + pd.Timestamp(0)}
    stamps = stamps.astype(str)
    if time_format and re.search("%[HIMSXcT]", time_format):
        zoned = "%z" in time_format.lower()
        parsed = pd.to_datetime(stamps.str.strip(), format=time_format, errors="coerce", utc=zoned)
        _require(parsed.notna().to_numpy(), stamps, f"does not match {time_format!r}")
        return {"": parsed}
    text = pa.array(stamps)
    if not time_format and (iso := _from_iso(text)) is not None:
        return {"": iso.set_axis(stamps.index)}

    day_of_row, clock = _split_aligned(text) or _split(text, stamps)
    clock = clock.set_axis(stamps.index)
    codes, days = pd.factorize(day_of_row.to_pandas())
    if list(days) == [""]:
        return {"": clock}
    forms = (time_format,) if time_format else _DAYS
    dates = {form: pd.to_datetime(days, format=form, errors="coerce") for form in forms}
    dates = {form: day.where((day.year > 1700) & (day.year < 2250)) for form, day in dates.items()}
    nearest = max(dates.values(), key=lambda day: day.notna().sum())
    _require(nearest.notna()[codes], stamps, "is not a date in a known and constant format")
    return {
        form: clock + (day.to_numpy("M8[ns]") - np.datetime64(0, "ns"))[codes]
        for form, day in dates.items()
        if not day.hasnans
    }


def _from_iso(text: pa.Array) -> pd.Series | None:
    """The instants, if every stamp is in ISO 8601."""
    for iso in pa.timestamp("ns"), pa.timestamp("ns", "UTC"):
        with suppress(pa.ArrowInvalid):
            text[:1].cast(iso)  # a whole column fails slowly
            pieces = [text[at : at + PIECE] for at in range(0, len(text), PIECE)]
            with ThreadPoolExecutor(min(pa.cpu_count(), 4)) as pool:
                cast = pool.map(pc.cast, pieces, repeat(iso))
                return pd.concat([piece.to_pandas() for piece in cast], ignore_index=True)
    return None


def _split_aligned(text: pa.Array) -> tuple[pa.Array, pd.Series] | None:
    """A quicker `_split`, for dates of one length followed by ISO clock times."""
    first = text[0].as_py()
    if not (first.isascii() and (day := re.match(r"[^:]+(?= \d\d:)", first))):
        return None
    clock = _from_iso(pc.binary_replace_slice(text, 0, day.end(), "1970-01-01"))
    if clock is None:
        return None
    return pc.binary_slice(text.cast(pa.large_binary()), 0, day.end()).cast(text.type), clock


def _split(text: pa.Array, stamps: pd.Series) -> tuple[pa.Array, pd.Series]:
    """Each stamp's date, still as text, and its clock time as an instant on 1 January 1970."""
    parts = pc.extract_regex(text, _STAMP)
    _require(np.asarray(parts.is_valid()), stamps, "is not a date or a time")

    def field(name: str) -> pa.Array:
        return pc.struct_field(parts, name)

    def count(digits: pa.Array) -> np.ndarray:
        return np.asarray(pc.ascii_lpad(digits, 1, "0").cast(pa.int64()))

    half = pc.ascii_lower(field("half"))
    hours = count(field("hour"))
    hours = np.where(pc.equal(half, ""), hours, hours % 12 + 12 * np.asarray(pc.equal(half, "pm")))
    codes, zones = pd.factorize(field("zone").to_pandas())
    _require(
        (zones != "")[codes] == (zones[0] != ""), stamps, "differs from the first in having a zone"
    )
    offsets = np.array([_offset(zone) for zone in zones])[codes]
    seconds = 60 * (60 * hours + count(field("minute")) - offsets) + count(field("second"))
    fraction = pc.utf8_slice_codeunits(pc.ascii_rpad(field("fraction"), 9, "0"), 0, 9)
    clock = pd.Series((seconds * 10**9 + count(fraction)).view("M8[ns]"))
    return field("day"), clock.dt.tz_localize("UTC" if zones[0] else None)


def _offset(zone: str) -> int:
    """A UTC offset in minutes."""
    digits = re.sub(r"\D", "", zone).ljust(4, "0")
    return (-1 if "-" in zone else 1) * (60 * int(digits[:2]) + int(digits[2:]))


def _require(good: np.ndarray, stamps: pd.Series, fault: str) -> None:
    if not good.all():
        at = good.argmin()
        raise DataError(
            f"the time {stamps.iloc[at][:60]!r} in row {stamps.index[at]} {fault}. Correct it, or "
            "describe the column with time_format=, such as '%d/%m/%Y %H:%M:%S'."
        )
