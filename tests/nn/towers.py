"""Small towers with lively parameters, and a run of one that collects everything it changes."""

import copy

import torch

from tests.ops.compare import incoming_gradient, poisoned_buffers
from tests.ops.recorder import record_operators
from unihead_ops import use_backend
from unihead_ops.nn import UniHead

CHANNELS = 32
SMALL = [(5, 7), (3, 4), (1, 2)]
FOLDING = [(15, 21), (4, 5)]  # Just large enough for the attention to fold, at this width.


def lively(module):
    """Replaces the initial values, at which most branches add next to nothing."""
    for name, tensor in module.state_dict().items():
        if name.endswith("running_var"):
            tensor.uniform_(0.5, 1.5)
        elif name.endswith("bias") or name.endswith("running_mean"):
            tensor.normal_(0, 0.3)
        elif name.endswith("temperature"):
            tensor.mul_(torch.tensor([3, 5]))
        elif tensor.ndim == 1 or tensor.shape[1:] == (1, 1, 1):
            tensor.normal_(1, 0.2)
        elif tensor.ndim > 1:
            tensor.normal_(0, tensor[0].numel() ** -0.5)
    return module


def tower(num_dat=1, num_cit=1, **options):
    return lively(UniHead(CHANNELS, num_dat, num_cit, **options))


def pyramid(shapes, batch=2):
    return [torch.randn(batch, CHANNELS, *shape) for shape in shapes]


def step(model, levels, device="cpu", dtype=torch.float32, *, autocast=None, wrap=None):
    """Outputs, gradients and buffers, by name, after a pass each way through a copy of `model`."""
    model = copy.deepcopy(model).to(device, dtype)
    levels = [level.detach().to(device, dtype).requires_grad_() for level in levels]
    with poisoned_buffers() if wrap is None else torch.enable_grad():
        with torch.autocast(levels[0].device.type, autocast, enabled=autocast is not None):
            classes, boxes = (model if wrap is None else wrap(model))(levels)
        output = torch.cat([level.flatten() for level in classes + boxes])
        output.backward(incoming_gradient(output))
    results = {
        "output": output.detach(),
        "levels": torch.cat([level.grad.flatten() for level in levels]),
        **{name: parameter.grad for name, parameter in model.named_parameters()},
        **dict(model.named_buffers()),
    }
    return {name: tensor.cpu() for name, tensor in results.items()}


def eager_step(*arguments, **options):
    with use_backend("eager"):
        return step(*arguments, **options)


def operators_run(model, levels):
    with record_operators() as calls:
        model(levels)
    return {call.operator.name().removeprefix("unihead_ops::") for call in calls}


def assert_close(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        error = (actual[name].double() - wanted).norm()
        assert error <= tolerance * wanted.double().norm(), f"{name}: error {error:.3g}"
