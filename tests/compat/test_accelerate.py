"""What `accelerate` promises of any model. torchvision's module is the plain case."""

import copy
import io
import logging
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import torchvision
from torch import nn

import unihead_ops
from tests.compat import transformers_models
from tests.compat.checks import (
    assert_same,
    float_tensors,
    launched_kernels,
    outputs_and_gradients,
    ran_both_passes,
    randomize,
)
from tests.test_export import FREE_SIZES, assert_runtime_agrees
from unihead_ops.compat._mixin import Mixin


class SelfDeforming(torchvision.ops.DeformConv2d):
    """A user's subclass, which reaches torchvision's forward through super()."""

    def __init__(self):
        super().__init__(4, 6, 3, stride=2, padding=2, dilation=2, groups=2)
        self.offset_and_mask = nn.Conv2d(4, 27, 3, stride=2, padding=1)

    def forward(self, x):
        offset, mask = self.offset_and_mask(x).split([18, 9], dim=1)
        return super().forward(x, offset, mask.sigmoid())


class TorchvisionNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = SelfDeforming()
        self.offset = nn.Conv2d(6, 18, 3)
        self.second = torchvision.ops.DeformConv2d(6, 4, 3, bias=False)

    def forward(self, x):
        x = self.first(x)
        return self.second(x, self.offset(x))


class MmcvNet(nn.Module):
    def __init__(self, ops):
        super().__init__()
        self.convs = nn.Sequential(
            ops.DeformConv2dPack(4, 8, 3, padding=1), ops.ModulatedDeformConv2dPack(8, 8, 3)
        )
        self.attention = ops.MultiScaleDeformableAttention(8, 2, 1, dropout=0, batch_first=True)

    def forward(self, x):
        tokens = self.convs(x).flatten(2).transpose(1, 2)
        return self.attention(
            tokens,
            reference_points=tokens[:, :, None, :2].sigmoid(),
            spatial_shapes=torch.tensor([[x.shape[2] - 2, x.shape[3] - 2]]),
            level_start_index=torch.tensor([0]),
        )


class TransformersNet(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.model = transformers_models.build(name)

    def forward(self, x):
        return self.model(nn.functional.interpolate(x[:, :3], scale_factor=8))[:2]


@pytest.fixture(params=["torchvision", "mmcv", "deformable_detr", "d_fine"])
def original(request):
    if request.param == "torchvision":
        return randomize(TorchvisionNet())
    if request.param == "mmcv":
        return randomize(MmcvNet(request.getfixturevalue("mmcv_ops")))
    return TransformersNet(request.param)


def run(model):
    x = torch.randn(2, 4, 8, 12, generator=torch.Generator().manual_seed(1))
    x = x.to(next(model.parameters()))
    return outputs_and_gradients(lambda: model(x), model.parameters())


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def test_results_match_torchvision():
    model = randomize(TorchvisionNet())
    expected = run(model)
    unihead_ops.accelerate(model)
    with launched_kernels() as kernels, pytest.MonkeyPatch.context() as patch:
        patch.delattr(torchvision.ops.deform_conv, "deform_conv2d")
        assert_same(run(model), expected, tolerance=1e-5)
    assert ran_both_passes(kernels, "deform_conv")


def test_everything_but_the_forward_pass_stays(original):
    modules, parameters = list(original.modules()), list(original.parameters())
    classes, keys = [type(module) for module in modules], list(original.state_dict())
    assert unihead_ops.accelerate(original) is original
    assert list(original.modules()) == modules
    assert all(map(isinstance, modules, classes))
    assert list(map(id, original.parameters())) == list(map(id, parameters))
    assert list(original.state_dict()) == keys


@pytest.mark.parametrize("form", ["fused", "eager"])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_every_output_keeps_its_layout(original, memory_format, form):
    x = torch.randn(2, 4, 8, 12).contiguous(memory_format=memory_format)
    accelerated = unihead_ops.accelerate(copy.deepcopy(original))
    with unihead_ops.use_backend(form):
        assert output_strides(accelerated, x) == output_strides(original, x)


@torch.no_grad()
def output_strides(model, x):
    """Of each layer that is not a sampler, which an accelerated attention may skip."""
    strides = []
    for name, layer in model.named_modules():
        if not name.endswith(".attn"):
            layer.register_forward_hook(
                lambda _layer, _inputs, output: strides.extend(
                    tensor.stride() for tensor in float_tensors(output)
                )
            )
    model(x)
    return sorted(strides)


@pytest.mark.usefixtures("_restore_torchvision")
@pytest.mark.parametrize(("outputs", "side"), [(6, 5), (1, 5), (6, 3)])
def test_install_keeps_torchvisions_layout(outputs, side):
    x = torch.randn(2, 4, side, side).contiguous(memory_format=torch.channels_last)
    arguments = x, torch.randn(2, 18, side - 2, side - 2), torch.randn(outputs, 4, 3, 3)
    expected = torchvision.ops.deform_conv2d(*arguments)
    unihead_ops.compat.torchvision.install()
    actual = torchvision.ops.deform_conv2d(*arguments)
    torch.testing.assert_close(actual, expected, check_stride=True, rtol=1e-4, atol=1e-4)


def test_other_models_are_untouched():
    earlier = TorchvisionNet()
    unihead_ops.accelerate(TorchvisionNet())
    with launched_kernels() as kernels:
        run(earlier)
        run(TorchvisionNet())
    assert not kernels


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_duplicate_is_accelerated_and_independent(original, duplicate):
    model = unihead_ops.accelerate(original)
    twin = duplicate(model)
    expected = run(model)
    randomize(model)
    assert list(map(type, twin.modules())) == list(map(type, model.modules()))
    assert_same(run(twin), expected, tolerance=1e-5)


def test_replaced_modules_compile_without_graph_breaks(original):
    # In float32, some gradients hold only rounding noise, which the number of threads changes.
    model = unihead_ops.accelerate(original).double()
    expected = run(model)
    for module in model.modules():
        if isinstance(module, Mixin):
            module.compile(backend="aot_eager", fullgraph=True)
    with launched_kernels() as kernels:
        assert_same(run(model), expected, tolerance=1e-3)
    assert kernels


@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_a_whole_model_compiles(compiler):
    model = TransformersNet("deformable_detr").double()
    expected = run(model)
    compiled = torch.compile(unihead_ops.accelerate(model), backend=compiler)
    with launched_kernels() as kernels:
        assert_same(run(compiled), expected, tolerance=1e-3)
    assert ran_both_passes(kernels, "deform_attn")


@pytest.mark.parametrize("original", ["torchvision", "mmcv"], indirect=True)
def test_exports_to_onnx(original, tmp_path):
    model = unihead_ops.accelerate(original).eval().requires_grad_(False)
    example, path = torch.randn(2, 4, 10, 12), tmp_path / "model.onnx"
    torch.onnx.export(model, (example,), path, dynamic_shapes=FREE_SIZES, verbose=False)
    assert "DeformConv" in assert_runtime_agrees(path, model, [torch.randn(3, 4, 15, 9)])


def test_logs_once_what_it_replaced(caplog, recwarn):
    with caplog.at_level(logging.INFO, "unihead_ops"):
        unihead_ops.accelerate(unihead_ops.accelerate(TorchvisionNet()))
    assert caplog.messages == [
        "accelerate replaced 1 × SelfDeforming, 1 × DeformConv2d in TorchvisionNet"
    ]
    assert not recwarn


def test_warns_when_there_is_nothing_to_replace():
    with pytest.warns(UserWarning, match="nothing to replace in Linear"):
        unihead_ops.accelerate(nn.Linear(2, 2))


def test_warns_of_a_forward_set_on_the_instance():
    model = TorchvisionNet()
    model.second.forward = model.second.forward
    with pytest.warns(UserWarning, match="left DeformConv2d alone"):
        unihead_ops.accelerate(model)


def test_refuses_what_is_not_a_module():
    with pytest.raises(TypeError, match="model is a dict"):
        unihead_ops.accelerate({})


@pytest.mark.usefixtures("_restore_torchvision")
def test_install_replaces_torchvisions_function():
    model = randomize(TorchvisionNet())
    expected = run(model)
    unihead_ops.compat.torchvision.install()
    with launched_kernels() as kernels:
        assert_same(run(model), expected, tolerance=1e-5)
    assert ran_both_passes(kernels, "deform_conv")


def test_importing_us_imports_no_foreign_library():
    code = "import sys, unihead_ops.compat; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "unihead_ops.compat.mmcv" in modules
    assert not {"torchvision", "mmcv", "mmengine", "transformers", "onnx"} & set(modules)


class SideBySide(nn.ModuleList):
    def forward(self, x):
        return [net(x) for net in self]


def train_one_step(model, images):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    sum(output.square().mean() for output in float_tensors(model(images))).backward()
    optimizer.step()


def train_on_rank(rank, folder, images):
    unihead_ops.compat.mmcv.install()
    model = torch.load(folder / "model.pt", weights_only=False)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    with launched_kernels() as kernels:
        train_one_step(nn.parallel.DistributedDataParallel(model), images.chunk(2)[rank])
    assert ran_both_passes(kernels, "deform_conv")
    assert ran_both_passes(kernels, "deform_attn")
    torch.save(model.state_dict(), folder / f"{rank}.pt")
    dist.destroy_process_group()


def test_loads_in_new_processes_and_trains_under_ddp(mmcv_ops, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    nets = TorchvisionNet(), MmcvNet(mmcv_ops), TransformersNet("deformable_detr")
    model, images = randomize(SideBySide(nets)).double(), torch.randn(2, 4, 8, 12).double()
    torch.save(unihead_ops.accelerate(copy.deepcopy(model)), tmp_path / "model.pt")
    torch.multiprocessing.spawn(train_on_rank, (tmp_path, images), nprocs=2)

    train_one_step(model, images)
    for rank in range(2):
        trained = torch.load(tmp_path / f"{rank}.pt")
        torch.testing.assert_close(trained, model.state_dict(), atol=1e-7, rtol=1e-7)
