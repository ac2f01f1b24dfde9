"""`accelerate`: give another library's modules a forward pass that runs our operators.

A module keeps its identity, parameters, buffers and hooks. Only its class changes, to a subclass
that overrides `forward`, so `isinstance` checks still hold and other instances are untouched.
Foreign classes are recognised by name, which lets this package import none of their libraries.
"""

import functools
import logging
import warnings
from collections import Counter
from fnmatch import fnmatchcase
from typing import TypeVar

from torch import nn

from unihead_ops.compat import mmcv, torchvision, transformers
from unihead_ops.compat._mixin import Mixin

logger = logging.getLogger("unihead_ops")

Model = TypeVar("Model", bound=nn.Module)

_MIXINS = torchvision.MIXINS | mmcv.MIXINS | transformers.MIXINS


def accelerate(model: Model) -> Model:
    """Make `model`'s deformable convolutions and attentions run on our operators, in place.

    It knows the modules of torchvision, mmcv and transformers. Parameters, state-dict keys and
    results stay the same, and no other model is affected. What was replaced is logged at INFO
    level on the `unihead_ops` logger. A model with nothing to replace gets a warning.

    Returns:
        `model` itself.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module")

    replaced: Counter[str] = Counter()
    for module in model.modules():
        cls: type = type(module)
        if isinstance(module, Mixin) or (fast_class := _accelerated_class(cls)) is None:
            continue
        if obstacle := fast_class.obstacle(module):
            warnings.warn(f"accelerate left {fast_class.__name__} alone: {obstacle}", stacklevel=2)
            continue
        module.__class__ = fast_class
        replaced[fast_class.__name__] += 1

    name = type(model).__name__
    if replaced:
        summary = ", ".join(f"{count} × {kind}" for kind, count in replaced.items())
        logger.info("accelerate replaced %s in %s", summary, name)
    elif not any(isinstance(module, Mixin) for module in model.modules()):
        warnings.warn(
            f"accelerate found nothing to replace in {name}. It knows the deformable convolution "
            "and attention modules of torchvision, mmcv and transformers; for code that calls "
            "their functions directly, use one of the install() functions of unihead_ops.compat.",
            stacklevel=2,
        )
    return model


@functools.cache
def _accelerated_class(cls: type) -> type[Mixin] | None:
    """The subclass of `cls` that runs our operators, or None if `cls` is not one that we know."""
    for ancestor in cls.__mro__:
        if (mixin := _mixin_for(ancestor)) is None:
            continue
        # In someone's own subclass, our forward goes just ahead of the library's: theirs still
        # runs, and reaches ours through super().
        bases: tuple = (mixin, cls) if ancestor is cls else (cls, _accelerated_class(ancestor))
        namespace = {"__module__": __name__, "__reduce_ex__": _reducer(cls)}
        return type(cls.__name__, bases, namespace)
    return None


def _mixin_for(cls: type) -> type[Mixin] | None:
    name = f"{cls.__module__}.{cls.__qualname__}"
    return next((mixin for pattern, mixin in _MIXINS.items() if fnmatchcase(name, pattern)), None)


def _reducer(cls: type) -> object:
    """A class made at run time has no name to pickle, so its instances record the foreign one."""
    return lambda module, _protocol: (_restore, (cls,), module.__getstate__())


def _restore(cls: type) -> nn.Module:
    """An empty accelerated `cls`, for pickle to fill. Saved models refer to this name."""
    return object.__new__(_accelerated_class(cls) or cls)
