"""Single values that JSON lacks: dates and times, exact numbers, bytes and other labels."""

import datetime
import enum
import re
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePath
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from ppl_models.core.codec.tagged import Builders, Tagged

_ENUM_BASES = {"int": enum.IntEnum, "str": enum.StrEnum, "object": enum.Enum}


def parts(value: object) -> Tagged | None:
    """The tag and parts of a single value; None for anything else."""
    match value:
        case enum.Enum():
            cls = type(value)
            base = (
                "int" if isinstance(value, int) else "str" if isinstance(value, str) else "object"
            )
            members = {name: member.value for name, member in cls.__members__.items()}
            return "enum", cls.__module__, cls.__qualname__, base, members, value.name
        case np.number() | np.bool_() | np.datetime64():
            return "scalar", value.dtype.str, value.tobytes()
        case bytes():
            return "bytes", value.hex()
        case complex():
            return "complex", value.real, value.imag
        case Decimal():
            return "decimal", str(value)
        case Fraction():
            return "fraction", value.numerator, value.denominator
        case UUID():
            return "uuid", str(value)
        case PurePath():
            return "path", value.as_posix(), isinstance(value, Path)
        case re.Pattern():
            return "pattern", value.pattern, int(value.flags)
        case pd.Interval():
            return "interval", value.left, value.right, value.closed
    return ("missing",) if value is pd.NA else _time_parts(value)


def _time_parts(value: object) -> Tagged | None:
    if value is pd.NaT:
        return ("not_a_time",)
    match value:
        case pd.Timestamp():
            return "instant", value.to_datetime64(), value.tzinfo
        case pd.Timedelta():
            return "duration", value.to_timedelta64()
        case pd.Period():
            return "period", value.ordinal, value.freqstr
        case datetime.datetime():
            return "datetime", value.date(), value.timetz()
        case datetime.date():
            return "date", value.isoformat()
        case datetime.time():
            return "time", value.replace(tzinfo=None).isoformat(), value.tzinfo, value.fold
        case datetime.timedelta():
            return "time_span", value.days, value.seconds, value.microseconds
        case datetime.tzinfo():
            return _zone_parts(value)
    return None


def _zone_parts(zone: datetime.tzinfo) -> Tagged:
    """A zone of any library, by its name in the IANA database or by its fixed offset."""
    import pyarrow as pa

    offset = zone.utcoffset(None)
    if offset is not None and not isinstance(zone, ZoneInfo):
        return "fixed_zone", offset
    return "zone", pa.timestamp("s", zone).tz


def _instant(utc: np.datetime64, zone: datetime.tzinfo | None) -> pd.Timestamp:
    naive = pd.Timestamp(utc)
    return naive if zone is None else naive.tz_localize("UTC").tz_convert(zone)


def _subclasses(cls: type[enum.Enum]) -> Iterator[type[enum.Enum]]:
    for child in cls.__subclasses__():
        yield child
        yield from _subclasses(child)


def _enum_member(
    module: str, qualified_name: str, base: str, members: dict[str, object], name: str
) -> enum.Enum:
    """A member of the user's enumeration if the process has defined it, and otherwise of a copy.

    Nothing is imported. The copy has the same name and members, and is found again the next time.
    """
    defined = [
        cls
        for cls in _subclasses(enum.Enum)
        if (cls.__module__, cls.__qualname__) == (module, qualified_name)
        and name in cls.__members__
    ]
    if defined:
        return defined[-1][name]
    short_name = qualified_name.rpartition(".")[2]
    return _ENUM_BASES[base](short_name, members, module=module, qualname=qualified_name)[name]


BUILDERS: Builders = {
    "enum": _enum_member,
    "scalar": lambda dtype, content: np.frombuffer(content, dtype)[0],
    "bytes": bytes.fromhex,
    "complex": complex,
    "decimal": Decimal,
    "fraction": Fraction,
    "uuid": UUID,
    "path": lambda text, is_concrete: Path(text) if is_concrete else PurePath(text),
    "pattern": re.compile,
    "interval": pd.Interval,
    "missing": lambda: pd.NA,
    "not_a_time": lambda: pd.NaT,
    "instant": _instant,
    "duration": pd.Timedelta,
    "period": lambda ordinal, frequency: pd.Period(ordinal=ordinal, freq=frequency),
    "datetime": datetime.datetime.combine,
    "date": datetime.date.fromisoformat,
    "time": lambda text, zone, fold: datetime.time.fromisoformat(text).replace(
        tzinfo=zone, fold=fold
    ),
    "time_span": datetime.timedelta,
    "fixed_zone": datetime.timezone,
    "zone": ZoneInfo,
}
