"""Checks of the options that the command and the Python functions share."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, get_args

from unihead_models.errors import UserError

MAX_SIDE, MAX_SHORT_SIDE = 8192, 4096


def check_count(name: str, value: Any, low: int = 1, high: int | None = None) -> None:
    """Raise unless `value` is None, or a whole number within the limits."""
    is_whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not (value is None or (is_whole and low <= value <= (value if high is None else high))):
        limits = f"at least {low}" if high is None else f"{low} to {high:,}"
        raise UserError(f"{name} must be {limits}, as a whole number; got {value!r}.")


def check_fraction(name: str, value: Any) -> None:
    """Raise unless `value` is None, or from 0 to 1."""
    if not (value is None or (isinstance(value, Real) and 0 <= float(value) <= 1)):
        raise UserError(f"{name} must be from 0 to 1, and is {value!r}.")


def check_choice(name: str, value: Any, choices: Any) -> None:
    """Raise unless `value` is None, or one of the `Literal` type `choices`."""
    if value not in (None, *get_args(choices)):
        raise UserError(f"{name} is {' or '.join(get_args(choices))}, and got {value!r}.")


def check_sides(sides: Sequence[int] | None) -> None:
    """Raise unless both sides of `--image-size` are within the limits."""
    if sides is None:
        return
    if not (isinstance(sides, Sequence) and len(sides) == 2):
        raise UserError(f"image_size is a short side and a long side, and got {sides!r}.")
    if not all(isinstance(side, Integral) and 1 <= side <= MAX_SIDE for side in sides):
        raise UserError(f"--image-size takes sides of 1 to {MAX_SIDE} pixels, and got {sides}.")


def short_and_long(image_size: Sequence[int] | None) -> tuple[int, int] | None:
    """Check `--image-size`, whose two sides may come in either order."""
    check_sides(image_size)
    if image_size and min(image_size) > MAX_SHORT_SIDE:
        raise UserError(
            f"--image-size takes a short side of up to {MAX_SHORT_SIDE}, and got {image_size}. "
            "Cut larger pictures into tiles."
        )
    return (int(min(image_size)), int(max(image_size))) if image_size else None
