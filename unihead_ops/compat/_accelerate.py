"""`accelerate`: give another library's modules a forward pass that runs our operators.

A module keeps its identity, parameters, buffers and hooks. Only its class changes, to a subclass
that overrides its methods, so `isinstance` checks still hold and other instances are untouched.
Foreign classes are recognised by name, which lets this package import none of their libraries.
Any other class is recognised by the functions that it calls.
"""

import functools
import logging
import warnings
from collections import Counter
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from torch import nn

from unihead_ops.compat import mmcv, transformers
from unihead_ops.compat._functions.replacement import Held, full_name, is_candidate, replacement_for
from unihead_ops.compat._functions.rerouting import rerouted_methods
from unihead_ops.compat._mixin import Mixin

logger = logging.getLogger("unihead_ops")

Model = TypeVar("Model", bound=nn.Module)
Forward = TypeVar("Forward", bound=Callable[..., Any])

_MIXINS = mmcv.MIXINS | transformers.MIXINS
_registered: dict[type, type[Mixin]] = {}


def accelerate(model: Model) -> Model:
    """Make `model`'s deformable convolutions and attentions run on our operators, in place.

    It knows the modules of mmcv and transformers, and any module that calls torchvision's
    `deform_conv2d` or a plain-PyTorch deformable attention or DCNv3. Parameters, state-dict keys
    and results stay the same, and no other model is affected. What was replaced is logged at INFO
    level on the `unihead_ops` logger. What has to stay gets a warning with the reason, and so does
    a model with nothing to replace.

    Returns:
        `model` itself.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module")

    replaced: Counter[str] = Counter()
    refusals: set[str] = set()
    for module in model.modules():
        if _replace_class(module, refusals) | _replace_attributes(module, refusals):
            replaced[type(module).__name__] += 1
    for refusal in sorted(refusals):
        warnings.warn(f"accelerate left {refusal}", stacklevel=2)

    name = type(model).__name__
    if replaced:
        summary = ", ".join(f"{count} × {kind}" for kind, count in replaced.items())
        logger.info("accelerate replaced %s in %s", summary, name)
    elif not any(map(_is_accelerated, model.modules())):
        warnings.warn(
            f"accelerate found nothing to replace in {name}. For code that calls a compiled "
            "extension, use unihead_ops.install(); for a layer with arithmetic of its own, "
            "unihead_ops.compat.register.",
            stacklevel=2,
        )
    return model


def register(cls: type[nn.Module]) -> Callable[[Forward], Forward]:
    """Decorates the `forward` that `accelerate` is to give to instances of `cls` from now on."""
    if not isinstance(cls, type) or not issubclass(cls, nn.Module):
        raise TypeError(f"cls is {cls!r}; expected a subclass of torch.nn.Module")

    def decorate(forward: Forward) -> Forward:
        _registered[cls] = type(cls.__name__, (Mixin,), {"forward": forward})
        _accelerated_class.cache_clear()
        _with_fast_methods.cache_clear()
        return forward

    return decorate


def _replace_class(module: nn.Module, refusals: set[str]) -> bool:
    if isinstance(module, Mixin):
        return False
    cls: type = type(module)
    for ancestor in cls.__mro__:
        if _mixin_for(ancestor) is not None:
            break
        refusals |= rerouted_methods(ancestor).refusals
    if (fast_class := _accelerated_class(cls)) is None:
        return False
    if obstacle := fast_class.obstacle(module):
        refusals.add(f"{cls.__name__} alone: {obstacle}")
        return False
    module.__class__ = fast_class
    return True


def _replace_attributes(module: nn.Module, refusals: set[str]) -> bool:
    """For a function that the module keeps, as it is or with some arguments bound."""
    held: dict[str, Any] = {}
    for name, value in vars(module).items():
        if not is_candidate(function := _unbound(value)):
            continue
        if isinstance(reason := replacement_for(function), str):
            refusals.add(f"{full_name(function)} alone: {reason}")
        elif value is function:
            held[name] = Held(function)
        elif obstacle := transformers.unless_bilinear(value.keywords.get("method", "default")):
            refusals.add(f"{type(module).__name__} alone: {obstacle}")
        else:
            held[name] = functools.partial(Held(function), *value.args, **value.keywords)
    vars(module).update(held)
    return bool(held)


def _unbound(value: Any) -> Any:
    return value.func if type(value) is functools.partial else value


def _is_accelerated(module: nn.Module) -> bool:
    holds_ours = any(type(_unbound(value)) is Held for value in vars(module).values())
    return holds_ours or isinstance(module, Mixin)


@functools.cache
def _accelerated_class(cls: type) -> type[Mixin] | None:
    """The subclass of `cls` that runs our operators, or None if `cls` has nothing to replace."""
    fast_class = _with_fast_methods(cls)
    if fast_class is None or issubclass(fast_class, Mixin):
        return fast_class
    # Only here: as a base that two parents shared, it would change their methods' order.
    return type(cls.__name__, (Mixin, fast_class), {"__module__": __name__})


@functools.cache
def _with_fast_methods(cls: type) -> type | None:
    methods: dict[str, Any] = {}
    if (mixin := _mixin_for(cls)) is not None:
        bases: tuple = mixin, cls
    else:
        methods = rerouted_methods(cls).value
        parents = [*filter(None, map(_with_fast_methods, cls.__bases__))]
        if not methods and not parents:
            return None
        # In someone's own subclass, our forward goes just ahead of the library's: theirs still
        # runs, and reaches ours through super().
        bases = cls, *parents
    namespace = {**methods, "__module__": __name__, "__reduce_ex__": _reducer(cls)}
    return type(cls.__name__, bases, namespace)


@functools.cache
def _known_mixin(cls: type) -> type[Mixin] | None:
    name = f"{cls.__module__}.{cls.__qualname__}"
    return next((mixin for pattern, mixin in _MIXINS.items() if fnmatchcase(name, pattern)), None)


def _mixin_for(cls: type) -> type[Mixin] | None:
    return _registered.get(cls) or _known_mixin(cls)


def _reducer(cls: type) -> object:
    """A class made at run time has no name to pickle, so its instances record the foreign one."""
    return lambda module, _protocol: (_restore, (cls,), module.__getstate__())


def _restore(cls: type) -> nn.Module:
    """An empty accelerated `cls`, for pickle to fill. Saved models refer to this name."""
    return object.__new__(_accelerated_class(cls) or cls)
