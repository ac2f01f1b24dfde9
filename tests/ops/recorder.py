"""Records which of the package's custom operators run."""

from contextlib import contextmanager
from typing import Any, NamedTuple

from torch.utils._python_dispatch import TorchDispatchMode


class Call(NamedTuple):
    operator: Any
    arguments: tuple
    keywords: dict
    result: Any

    @property
    def is_backward(self):
        return self.operator.name().endswith("_backward")


@contextmanager
def record_operators():
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            if operator.namespace == "unihead_ops":
                calls.append(Call(operator, args, kwargs or {}, result))
            return result

    with Recorder():
        yield calls
