"""Reverse-mode differentiation that does not start autograd's engine.

The engine counts the GPUs on its first run, even for CPU tensors. From then on the process ignores
changes to CUDA_VISIBLE_DEVICES, and a forked child can use neither CUDA nor autograd. A trial may
run as early as `import torchvision`, before a script has chosen its GPUs.
"""

from collections import defaultdict
from collections.abc import Sequence
from graphlib import TopologicalSorter
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from unihead_ops._core.torch_private import gradient_metadata

Edge = tuple[Any, int]  # A node of the graph, and one of the gradients that it takes.


@torch.no_grad()
def gradients(output: Tensor, leaves: Sequence[Tensor], grad: Tensor) -> list[Tensor]:
    """As `torch.autograd.grad` gives them, with zeros for a leaf that is not used."""
    pending: dict[Any, dict[int, Tensor]] = defaultdict(dict)
    pending[output.grad_fn][output.output_nr] = grad
    found = {}
    for node in _last_to_first(output.grad_fn):
        if not (grads := pending.pop(node, None)):
            continue
        if hasattr(node, "variable"):
            found[node.variable] = grads[0]
            continue
        for (earlier, index), term in _step(node, grads):
            if earlier is not None and term is not None:
                like = gradient_metadata(earlier)[index]
                term = term.sum_to_size(like.shape).to(like.dtype)
                pending[earlier][index] = pending[earlier].get(index, 0) + term
    return [found.get(leaf, torch.zeros_like(leaf)) for leaf in leaves]


def _last_to_first(root: Any) -> list[Any]:
    sources: dict[Any, list[Any]] = {}
    unseen = [root]
    while unseen:
        if (node := unseen.pop()) not in sources:
            sources[node] = [source for source, _ in node.next_functions if source is not None]
            unseen += sources[node]
    return [*TopologicalSorter(sources).static_order()][::-1]


def _step(node: Any, grads: dict[int, Tensor]) -> list[tuple[Edge, Tensor | None]]:
    arguments = [grads.get(index) for index in range(len(gradient_metadata(node)))]
    is_python = isinstance(node, BackwardCFunction)
    results = node.apply(*arguments) if is_python else node(*arguments)
    results, edges = results if isinstance(results, tuple) else (results,), node.next_functions
    if is_python:  # It gives a result for every argument, but has edges only for tensors.
        results = [x for x, need in zip(results, node.needs_input_grad, strict=False) if need]
        edges = [edge for edge in edges if edge[0] is not None]
    return list(zip(edges, results, strict=True))
