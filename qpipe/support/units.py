"""Sizes and durations as people read and write them."""

import re

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def parse_size(text: str) -> int | None:
    """Bytes in '4GB' or '512 MiB'; None if it is no size."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *((?:[kmgt]i?)?)b?", text.strip().lower())
    return int(float(match[1]) * _UNITS[match[2]]) if match else None


def parse_duration(text: str) -> float | None:
    """Seconds in '90s', '30 min' or '1h30m'; None if it is no duration. A bare number is none."""
    part = r"(\d{1,9}(?:\.\d+)?) *(d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?) *"
    if not re.fullmatch(f"(?:{part}){{1,4}}", text := text.strip().lower()):
        return None
    return sum(float(count) * _SECONDS[unit[0]] for count, unit in re.findall(part, text))


def size(count: float) -> str:
    for unit, scale, digits in (("GB", 1e9, 2), ("MB", 1e6, 1), ("kB", 1e3, 0)):
        if count >= scale:
            return f"{count / scale:.{digits}f} {unit}"
    return f"{count:.0f} B"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.{1 if seconds < 10 else 0}f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
