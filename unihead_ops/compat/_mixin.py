"""The base of the classes that `accelerate` mixes into foreign modules."""

from typing import TYPE_CHECKING, Any

from torch import nn


class Mixin(nn.Module):
    """Overrides a foreign module's `forward`, using the attributes that the module already has."""

    @classmethod
    def obstacle(cls, module: nn.Module) -> str | None:
        """Why `module` has to stay as it is, if it does."""
        if "forward" in vars(module):
            return "its forward is overridden on the instance (by a device map, for one)"
        return None

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
