"""Sizes, and the integer arithmetic that vLLM does on them."""

import re
from contextlib import suppress

from vramfit.errors import InputError

KIB = 2**10
MIB = 2**20
GIB = 2**30
MAX_SIZE_BYTES = 2**46
_UNIT_BYTES = {
    "b": 1,
    **{f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", 1)},
    **{f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgt", 1)},
}


_TOKEN_UNITS = {"": 1, "k": 1000, "K": KIB, "m": 1000**2, "M": MIB}


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def gib(size_bytes: float) -> str:
    return f"{size_bytes / GIB:.2f} GiB"


def parse_size(size: str | int, option: str) -> int:
    """Text must carry a unit; an int is bytes."""
    if isinstance(size, str) and size.strip() == "0":
        return 0
    if isinstance(size, str):
        match = re.fullmatch(r"\s*(\d{1,18}\.?\d*|\.\d+)\s*([a-z]+)\s*", size.lower())
        if not match or match[2] not in _UNIT_BYTES:
            raise InputError(f"{option} needs a size with a unit, such as 80GiB, not {size!r}.")
        size = round(float(match[1]) * _UNIT_BYTES[match[2]])
    if not 0 <= size <= MAX_SIZE_BYTES:
        raise InputError(f"{option} must be between 0 and 64 TiB.")
    return size


def whole_number(text: str, name: str, low: int, high: int) -> int:
    with suppress(ValueError):
        if low <= (number := int(text.removesuffix(".0"))) <= high:
            return number
    raise InputError(f"{name} must be a whole number from {low:,} to {high:,}, not {text!r}.")


def parse_tokens(text: str, option: str) -> int:
    """As vLLM reads a length: `4k` is 4,000 and `4K` is 4,096."""
    match = re.fullmatch(r"(\d{1,12}(?:\.\d{1,6})?)([kKmM]?)", text.strip().replace(",", ""))
    if not match:
        raise InputError(f"{option} must be a number of tokens, such as 4096 or 4k, not {text!r}.")
    return int(float(match[1]) * _TOKEN_UNITS[match[2]])
