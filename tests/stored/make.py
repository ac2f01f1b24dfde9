"""Stores programs and models as a user would, with the results that they gave.

Run it with the code of the release to be recorded: `python make.py FOLDER`. Never run it again on
an older release's folder, whose files stand for those that users have.
"""

import io
import lzma
import sys
from pathlib import Path

import torch
from torch import nn

import unihead_ops

FREE = torch.export.Dim.DYNAMIC
LEVELS = [(4, 5), (2, 3)]


def pattern(*shape):
    """Random numbers that repeat, and so compress to almost nothing."""
    period = torch.randn(101)
    return period[torch.arange(torch.Size(shape).numel()) % len(period)].view(shape)


@torch.no_grad()
def with_weights(model):
    for parameter in model.parameters():
        parameter.copy_(pattern(*parameter.shape) * parameter[0].numel() ** -0.5)
    return model.eval()


def results(model, args, kwargs):
    """Some of each output, and of the first input's gradient."""
    args, kwargs = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
    first = torch.utils._pytree.tree_leaves(args)[0].requires_grad_()
    outputs = torch.utils._pytree.tree_leaves(model(*args, **kwargs))
    (gradient,) = torch.autograd.grad(sum(output.sin().sum() for output in outputs), first)
    return [tensor.detach().flatten()[::7].clone() for tensor in (*outputs, gradient)]


class Operators(nn.Module):
    """The four public functions, and the attention module, which passes a reference."""

    def __init__(self):
        super().__init__()
        self.attention = unihead_ops.nn.MSDeformAttn(8, 2, 2, 2)
        self.conv = unihead_ops.nn.ModulatedDeformConv2dPack(8, 40, 3, stride=2, padding=1)
        self.temperature = nn.Parameter(torch.ones(2))

    def forward(self, x, shapes, starts, locations):
        qkv = self.conv(x).permute(0, 2, 3, 1).unflatten(3, (5, 2, 4))
        tokens = x.flatten(2).mT
        value = tokens.unflatten(2, (2, 4))
        return (
            unihead_ops.dual_axial_attention(*qkv[:, :, :, :4].chunk(2, 3), qkv[:, :, :, 4]),
            unihead_ops.channel_attention(value, value.sin(), value.cos(), self.temperature),
            unihead_ops.ms_deform_attn(value, shapes, starts, locations, locations[..., 0]),
            self.attention(tokens, locations[:, :, 0, :, 0], tokens, LEVELS),
        )


def tower():
    return with_weights(unihead_ops.nn.UniHead(32, 1, 1))


def pyramid():
    return ([pattern(2, 32, 5, 7), pattern(2, 32, 4, 6)],)


def level_table():
    return torch.tensor(LEVELS), torch.tensor([0, 20])


def programs():
    """Each name, module, arguments and free sizes."""
    yield "tower", tower(), pyramid(), ([{2: FREE, 3: FREE}] * 2,)
    arguments = pattern(2, 8, 2, 13), *level_table(), pattern(2, 26, 2, 2, 3, 2).sigmoid()
    yield "operators", with_weights(Operators()), arguments, None


def models():
    """Each name, model, arguments and keywords."""
    unihead_ops.compat.mmcv.install()
    import mmcv.ops
    import torchvision
    import transformers
    from transformers.models.deformable_detr import modeling_deformable_detr as detr

    def accelerated(model):
        return unihead_ops.accelerate(with_weights(model))

    x, tokens, points = pattern(2, 4, 5, 6), pattern(2, 26, 8), pattern(2, 26, 2, 2).sigmoid()
    shapes, starts = level_table()
    table = {"reference_points": points, "spatial_shapes": shapes, "level_start_index": starts}

    yield "unihead", tower(), pyramid(), {}
    attention = with_weights(unihead_ops.nn.MSDeformAttn(8, 2, 2, 2))
    yield "deformable_detr", attention, (tokens, points, tokens, shapes, starts), {}
    conv = torchvision.ops.DeformConv2d(4, 6, 3, padding=1)
    yield "torchvision", accelerated(conv), (x, pattern(2, 18, 5, 6)), {}
    convs = mmcv.ops.DeformConv2dPack(4, 4, 3), mmcv.ops.ModulatedDeformConv2dPack(4, 6, 3)
    yield "mmcv_convolutions", accelerated(nn.Sequential(*convs)), (x,), {}
    attention = mmcv.ops.MultiScaleDeformableAttention(8, 2, 2, 2, batch_first=True)
    yield "mmcv_attention", accelerated(attention), (tokens,), table
    config = transformers.DeformableDetrConfig(d_model=8, num_feature_levels=2)
    attention = detr.DeformableDetrMultiscaleDeformableAttention(config, 2, 2)
    keywords = table | {"encoder_hidden_states": tokens, "spatial_shapes_list": LEVELS}
    yield "transformers", accelerated(attention), (tokens,), keywords


def store(path, save, content):
    file = io.BytesIO()
    save(content, file)
    path.write_bytes(lzma.compress(file.getvalue()))


def main(folder):
    torch.manual_seed(0)
    folder.mkdir()
    calls = {}
    for name, module, args, free_sizes in programs():
        program = torch.export.export(module, args, dynamic_shapes=free_sizes)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # It would hold local paths.
        store(folder / f"{name}.pt2.xz", torch.export.save, program)
        calls[name] = args, {}, results(module, args, {})
    for name, model, args, kwargs in models():
        store(folder / f"{name}.pt.xz", torch.save, model)
        calls[name] = args, kwargs, results(model, args, kwargs)
    store(folder / "calls.xz", torch.save, calls)
    (folder / "schemas.txt").write_text("".join(f"{schema}\n" for schema in schemas()))


def schemas():
    every = torch._C._jit_get_all_schemas()
    return sorted(str(schema) for schema in every if schema.name.startswith("unihead_ops::"))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
