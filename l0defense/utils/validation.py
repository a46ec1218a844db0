"""Argument validation. Each message names the parameter, its value and the valid values."""

from collections.abc import Collection, Iterable, Mapping
from itertools import islice
from numbers import Integral, Real
from typing import Any

from l0defense.utils.errors import InputError, InputTypeError

MAX_LEVEL_COUNT = 4096  # Every value of a 12-bit image.
MAX_ITERATION_COUNT = 100_000
MAX_PATCH_SIZE = 4096


def validate_integer(name: str, value: Any, minimum: int, maximum: int | None = None) -> int:
    """Return ``value`` as an int from ``minimum`` to ``maximum`` inclusive."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise InputTypeError(f"{name}={value!r} must be an integer")
    if int(value) < minimum:
        raise InputError(f"{name}={value} is too small; choose {name} >= {minimum}")
    if maximum is not None and int(value) > maximum:
        raise InputError(f"{name}={value} is too large; choose {name} <= {maximum}")
    return int(value)


def validate_number(name: str, value: Any, low: float, high: float = float("inf")) -> float:
    """Return ``value`` as a float from ``low`` to ``high`` inclusive."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise InputTypeError(f"{name}={value!r} must be a number")
    if not low <= float(value) <= high:
        raise InputError(f"{name}={value} is out of range; choose {low:g} <= {name} <= {high:g}")
    return float(value)


def validate_levels(levels: Any) -> list[float]:
    """Return increasing values in [0, 1]. ``levels`` is those values, or a count of evenly spaced ones."""
    if not isinstance(levels, Iterable) or isinstance(levels, str):
        level_count = validate_integer("levels", levels, 2, MAX_LEVEL_COUNT)
        return [index / (level_count - 1) for index in range(level_count)]
    values = [validate_number("level", level, 0, 1) for level in islice(levels, MAX_LEVEL_COUNT + 1)]
    if len(values) > MAX_LEVEL_COUNT:
        raise InputError(f"levels has too many values; pass at most {MAX_LEVEL_COUNT}")
    if len(values) < 2 or values != sorted(set(values)):
        raise InputError(f"levels={values} must be two or more strictly increasing values, as in [0, 0.5, 1]")
    return values


def validate_choice(name: str, value: Any, choices: Collection[Any]) -> Any:
    """Return ``value`` if it is in ``choices``."""
    if value not in list(choices):  # A mapping or set would raise TypeError for an unhashable value.
        raise InputError(f"{name}={value!r} is unknown; choose one of {', '.join(map(repr, choices))}")
    return value


def to_list(value: Any) -> list[Any]:
    """Convert a scalar or an iterable to a list. None gives an empty list."""
    if value is None:
        return []
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else [value]


def format_shape(size: Collection[int]) -> str:
    """Format ``size`` as in ``28x28``."""
    return "x".join([str(side) for side in size])
