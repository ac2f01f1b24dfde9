"""Gives a test a view of the launch code, and a way in."""

from contextlib import contextmanager
from unittest import mock

import torch

from unihead_ops._backends import Backend
from unihead_ops.ops.deform_attn import call, cpu, cuda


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


def launch_with_table(backend, table, *inputs):
    """Deformable attention's output and gradients, on a level table that nothing has checked."""
    device, arguments = (
        cuda if backend.is_gpu else cpu,
        call.Call(*inputs, None, None, [], table.points),
    )
    unwritten = call.outputs(arguments, lambda like, shape: like.new_full(shape, torch.nan))
    with (
        mock.patch.object(type(table), "of", return_value=table),
        mock.patch.object(device, "outputs", return_value=unwritten),
    ):
        output = device.forward(backend, arguments)
        backward = call.BackwardCall(torch.ones_like(output), *arguments, [True] * 3)
        return output, device.backward(backend, backward)
