"""A linear layer's passes, as matrix multiplications."""

from torch import Tensor

from unihead_ops._backends import Backend
from unihead_ops.ops.tower.linear.call import BackwardCall, Call
from unihead_ops.ops.tower.linear.matmul import outer_products, project


def forward(backend: Backend, call: Call) -> Tensor:
    return project(*call)


def backward(backend: Backend, call: BackwardCall) -> list[Tensor]:
    grad_output, input, weight, (needs_input, needs_weight) = call
    gradients = [project(grad_output, weight.T)] if needs_input else []
    return [*gradients, outer_products(grad_output, input)] if needs_weight else gradients
