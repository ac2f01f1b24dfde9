import pytest
import torch

from tests.emulator import EmulatedBackend
from unihead_ops import use_backend


@pytest.fixture(params=["forwards", "reverse", "cuda"])
def device(request):
    """The device of the CUDA kernels: the emulator in each thread order, or else a real GPU."""
    if (request.param == "cuda") != torch.cuda.is_available():
        pytest.skip("runs on a GPU if there is one, and otherwise on the emulator")
    if request.param == "cuda":
        yield torch.device("cuda")
        return
    with use_backend(EmulatedBackend(reverse=request.param == "reverse")):
        yield torch.device("cpu")
