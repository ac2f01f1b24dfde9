"""Shows a test which kernels the launch code chose."""

from contextlib import contextmanager
from unittest import mock

from unihead_ops._backends import Backend


@contextmanager
def record_launches():
    """Yields a list that gains the name of each kernel as it is launched."""
    names = []
    launch = Backend.launch

    def recording(backend, kernel, **fields):
        names.append(kernel)
        launch(backend, kernel, **fields)

    with mock.patch.object(Backend, "launch", recording):
        yield names
