"""Checks of the tower's options and inputs."""

from torch import Tensor

from unihead_ops._core.checks import check_floats, check_shape


def check_count(name: str, value: int, *, least: int, multiple_of: int = 1) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; expected an integer")
    if value < least:
        raise ValueError(f"{name} is {value}; expected at least {least}")
    if value % multiple_of:
        raise ValueError(f"{name} is {value}; expected a multiple of {multiple_of}")


def check_maps(maps: dict[str, Tensor], channels: int) -> None:
    """Each is an NCHW feature map of `channels`, with the batch size and device of the first."""
    check_floats(**maps)
    batch: int | str = "B"
    for name, feature_map in maps.items():
        if feature_map is None:
            raise TypeError(f"{name} is None; expected a tensor")
        check_shape(name, feature_map, (batch, channels, "H", "W"))
        batch, _, height, width = feature_map.shape
        if height == 0 or width == 0:
            raise ValueError(f"{name} is {height}×{width}; expected at least 1×1")
