"""Dates and clock times, from text to instants.

A stamp is cut at its first colon. The part before it, the day and the hour, takes few distinct
values, so every known form of date can be tried on it. The rest is ISO 8601 in any form.
"""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from torchsysid.errors import DataError

_ORDERS = ("%Y-%m-%d", "%d-%m-%Y", "%m-%d-%Y", "%d-%m-%y", "%m-%d-%y", "%y-%m-%d", "%d-%m", "%m-%d")
_DAYS = (
    *(order.replace("-", mark) for mark in "-/." for order in _ORDERS),
    *("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y"),
    *("%d.%m.", "%d %b", "%d %B", "%d-%b", "%b %d", "%B %d", "%b-%d"),
)
_DAY_AND_HOUR = r"^(?P<day>.*?)(?:^|T|,?\s+)(?P<hour>\d{1,6})$"
_DURATION_DAYS = r"^(?:(\d{1,5}) ?d(?:ays?)?)?$"
EPOCH = pd.Timestamp("1970-01-01")
SPREADSHEET_EPOCH = pd.Timestamp("1899-12-31")  # a sheet shows 25 hours as 01:00 on 1 January 1900
LEAP_YEAR, COMMON_YEAR = 2000, 2001  # given to dates without a year
YEARS = (1700, 2250)  # the range of instants that are counted in nanoseconds


def readings(stamps: pd.Series, time_format: str | None) -> dict[str, pd.Series]:
    """Every way to read a column without missing cells, keyed by the format of its dates.

    There are several where day and month can change places. Stamps with a UTC offset come
    back aware of it, and clock times without a date lie on `EPOCH`.
    """
    if stamps.dtype.kind == "M":
        return {"": stamps}
    if stamps.dtype.kind == "m":
        return {"": stamps + EPOCH}
    stamps = stamps.astype(str).str.strip()
    if time_format and re.search("%[HIMSXcT]", time_format):
        zoned = "%z" in time_format.lower()
        parsed = pd.to_datetime(stamps, format=time_format, errors="coerce", utc=zoned)
        _require(parsed.notna().to_numpy(), stamps, f"does not match {time_format!r}")
        return {"": parsed}

    with_clock = stamps.where(stamps.str.contains(":", regex=False), stamps + " 0:00")
    halves = pc.split_pattern(pa.array(with_clock), ":", max_splits=1)
    front_of_row, fronts = pd.factorize(pc.list_element(halves, 0).to_pandas())
    rest_of_row, rests = pd.factorize(pc.list_element(halves, 1).to_pandas())
    front = fronts.str.extract(_DAY_AND_HOUR)
    _require(front["hour"].notna().to_numpy()[front_of_row], stamps, "is not a date or a time")
    hours = front["hour"].to_numpy(np.int64)[front_of_row]
    clock = _clock(hours, rests.str.upper(), rest_of_row, stamps)

    day_of_front, days = pd.factorize(front["day"].str.replace(r"\s+", " ", regex=True))
    day_of_row = day_of_front[front_of_row]
    forms = (time_format,) if time_format else ("", *_DAYS)
    dates = {form: _dates(days, form) if form else _duration_days(days) for form in forms}
    nearest = max(dates.values(), key=lambda date: date.notna()[day_of_row].sum())
    _require(nearest.notna()[day_of_row], stamps, "is not a date in a known and constant format")
    return {
        form: clock + (date - EPOCH).to_numpy("m8[ns]")[day_of_row]
        for form, date in dates.items()
        if not date.hasnans
    }


def _clock(
    hours: np.ndarray, rests: pd.Index, rest_of_row: np.ndarray, stamps: pd.Series
) -> pd.Series:
    """Each stamp's clock time as an instant from `EPOCH`. Hours may run to 24 and beyond."""
    morning, afternoon = (rests.str.contains(half, regex=False) for half in ("AM", "PM"))
    if (twelve_hour := morning | afternoon).any():
        hours = np.where(twelve_hour[rest_of_row], hours % 12 + 12 * afternoon[rest_of_row], hours)
        rests = rests.str.replace(r"\s*[AP]M", "", regex=True)
    for written, iso in ((",", "."), ("UTC", "Z"), ("GMT", "Z")):
        rests = rests.str.replace(written, iso, regex=False)
    zoned = rests.str.contains("[Z+-]")
    past_the_hour = pd.to_datetime(
        f"{EPOCH.date()} 00:" + rests, format="ISO8601", errors="coerce", utc=bool(zoned.any())
    )
    _require(past_the_hour.notna()[rest_of_row], stamps, "is not a date or a time")
    _require((zoned == zoned[0])[rest_of_row], stamps, "differs from the first in having a zone")
    clock = past_the_hour.as_unit("ns")[rest_of_row] + hours.astype("m8[h]").astype("m8[ns]")
    return pd.Series(clock, stamps.index)


def _dates(days: pd.Index, form: str) -> pd.DatetimeIndex:
    """The days in one format; NaT where they do not have it."""
    if not re.search("%[YyxG]", form):
        days, form = days + " " + _years(days, form), f"{form} %Y"
    dates = pd.to_datetime(days, format=form, errors="coerce")
    return dates.where((dates.year > YEARS[0]) & (dates.year < YEARS[1]))


def _years(days: pd.Index, form: str) -> pd.Index:
    """Years for days that have none. January follows December, and 29 February exists if used."""
    dates = pd.to_datetime(days + f" {LEAP_YEAR}", format=f"{form} %Y", errors="coerce")
    month_steps = np.nan_to_num(np.diff(dates.month, prepend=np.nan))
    new_years = -np.rint(month_steps / 12).astype(int).cumsum()
    leap_days = new_years[(dates.month == 2) & (dates.day == 29)]
    first_year = LEAP_YEAR - leap_days[0] if len(leap_days) else COMMON_YEAR - new_years.min()
    return pd.Index(first_year + new_years).astype(str)


def _duration_days(days: pd.Index) -> pd.DatetimeIndex:
    """The whole days of durations, from `EPOCH`: none, `2 days`, or a sheet's `1900-01-02`."""
    counts = pd.to_numeric(days.str.extract(_DURATION_DAYS)[0]).to_numpy(float)
    durations = pd.to_timedelta(np.where(days == "", 0, counts), unit="D")
    in_sheet = pd.to_datetime(days, format="%Y-%m-%d", errors="coerce")
    in_sheet = in_sheet.where(in_sheet.year == 1900) - SPREADSHEET_EPOCH
    return EPOCH + durations.where(durations.notna(), in_sheet)


def _require(good: np.ndarray, stamps: pd.Series, fault: str) -> None:
    if not good.all():
        at = good.argmin()
        raise DataError(
            f"the time {stamps.iloc[at][:60]!r} in row {stamps.index[at]} {fault}. Correct it, or "
            "describe the column with time_format=, such as '%d/%m/%Y %H:%M:%S'."
        )
