"""Parse and format human-readable byte sizes and durations."""

import re

_SIZE_UNITS = "KMGT"


def parse_size(text: str) -> int:
    if not (match := re.fullmatch(rf"(\d+(?:\.\d+)?) ?([{_SIZE_UNITS}])(?:I?B)?|0", text.upper())):
        raise ValueError("expected a size such as 800M or 12G")
    return int(float(match[1]) * 1024 ** (_SIZE_UNITS.index(match[2]) + 1)) if match[1] else 0


def format_size(size: float) -> str:
    if size >= 2**30:
        return f"{size / 2**30:.1f} GB"
    return f"{size / 2**20:.0f} MB" if size >= 2**20 else f"{size / 2**10:.0f} kB"


def format_duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"
