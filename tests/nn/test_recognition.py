"""However a user alters a tower, it gives the eager result. An unaltered one fuses."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules import module as every_module
from torch.nn.utils import parametrizations, prune
from torchvision.ops import FrozenBatchNorm2d

from tests.nn.towers import CHANNELS, FOLDING, lively, operators_run, pyramid, tower
from tests.ops.compare import using_threads
from unihead_ops import use_backend
from unihead_ops.nn import (
    CrossTaskTransformer,
    DualAxialTransformer,
    ModulatedDeformConv2dPack,
    UniHead,
)
from unihead_ops.nn._layers import FeedForward, LevelBatchNorm
from unihead_ops.nn.linear import WideLinear

C = CHANNELS
NORM = "box_cit.0.locality.batch_norms.1"
SHAPES = [(4, 5), (2, 3)]


class LowRankAdapter(nn.Module):
    """As LoRA libraries wrap a layer: it still shows the base layer's weight and bias."""

    def __init__(self, base):
        super().__init__()
        self.base = base
        self.update = nn.Sequential(nn.Linear(base.in_features, 2), nn.Linear(2, base.out_features))

    weight = property(lambda self: self.base.weight)
    bias = property(lambda self: self.base.bias)

    def forward(self, x):
        return self.base(x) + self.update(x)


class RoundedWeight(torch.Tensor):
    """As weight-only quantisation leaves a layer: its type stays, and its weight's changes."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            if function is F.linear:
                return F.linear(args[0], (8 * args[1]).round() / 8, *args[2:])
            result = function(*args, **(kwargs or {}))
            return result.as_subclass(cls) if function is torch.Tensor.detach else result


class GatedBlock(DualAxialTransformer):
    def forward(self, x):
        return super().forward(x) * x.sigmoid()


def replace(path, make):
    return lambda model: model.set_submodule(path, lively(make()).double())


def change(path, function):
    return lambda model: function(model.get_submodule(path))


def assign(path, **values):
    def alter(model):
        for name, value in values.items():
            setattr(model.get_submodule(path), name, value)

    return alter


def tie(path, other, name):
    def alter(model):
        setattr(model.get_submodule(path), name, getattr(model.get_submodule(other), name))

    return alter


def each(kind, **values):
    def alter(model):
        for path, layer in model.named_modules():
            if isinstance(layer, kind):
                assign(path, **values)(model)

    return alter


def depthwise(size=3, **options):
    return lambda: nn.Conv2d(C, C, size, **{"padding": size // 2, "groups": C} | options)


def cit(**options):
    return replace("box_cit.0", lambda: CrossTaskTransformer(C, **options))


def doubling(name):
    def alter(layer):
        method = getattr(layer, name)
        setattr(layer, name, lambda *arguments: 2 * method(*arguments))

    return alter


def adapt(block):
    block.qkv = LowRankAdapter(block.qkv).double()


def round_weight(layer):
    layer.weight = nn.Parameter(layer.weight.detach().as_subclass(RoundedWeight), False)


def make_sparse(layer):
    layer.weight = nn.Parameter(layer.weight.detach().to_sparse(), False)


def share_memory(model):
    source = model.get_submodule("class_cit.0.locality.batch_norms.0")
    model.get_submodule(NORM).running_var.data = source.running_var.data


def tie_in_depth(model):
    model.class_cit.append(model.class_cit[0])
    model.box_cit.append(copy.deepcopy(model.box_cit[0]))


def shorten_locality(block):
    del block.convs[3]


def broadcast_bias(layer):
    layer.bias = nn.Parameter(layer.bias.detach()[:1])


def prune_and_train(layer):
    prune.l1_unstructured(layer, "weight", 0.5)
    layer.weight_orig.data *= 2


ALTERATIONS = {
    "dilated position": replace("class_position", depthwise(padding=2, dilation=2)),
    "reflected position": replace("box_position", depthwise(padding_mode="reflect")),
    "wide position": replace("box_position", depthwise(5)),
    "dense position": replace("box_position", depthwise(groups=1)),
    "position with no bias": replace("box_position", depthwise(bias=False)),
    "no position": replace("box_position", nn.Identity),
    "circular padding": each(nn.Conv2d, padding_mode="circular"),
    "strided stem": replace("stems.0", lambda: nn.Conv2d(C, C, 3, 2, 1, bias=False)),
    "strided deformable stem": replace(
        "stems.0", lambda: ModulatedDeformConv2dPack(C, C, 3, 2, 1, bias=False)
    ),
    "subclassed block": replace("dat.0", lambda: GatedBlock(C)),
    "biased projection": replace("box_cit.0.attention.query", lambda: nn.Linear(C, C)),
    "unbiased projection": assign("class_cit.0.attention.project", bias=None),
    "broadcast bias": change("dat.0.project", broadcast_bias),
    "wider feed-forward": replace("box_cit.0.feed_forward", lambda: FeedForward(C, 3 * C)),
    "RMSNorm": replace("dat.0.norm", lambda: nn.RMSNorm(C)),
    "norm with no shift": replace("dat.0.norm", lambda: nn.LayerNorm(C, bias=False)),
    "norm with no weights": assign("box_cit.0.locality.norm", weight=None, bias=None),
    "eps of one attention norm": assign("box_cit.0.attention.other_norm", eps=0.1),
    "eps of one locality norm": assign("box_cit.0.locality.norm", eps=0.1),
    "eps of one feed-forward norm": assign("box_cit.0.feed_forward.norm", eps=0.1),
    "wider locality kernel": replace("box_cit.0.locality.convs.0", depthwise(3)),
    "shorter locality": change("box_cit.0.locality", shorten_locality),
    "one final norm": cit(final_norm=True),
    "a function as final norm": assign("box_cit.0", final_norm=torch.tanh),
    "one self-attention": cit(cross_task=False),
    "one unnormalised attention": cit(normalize=False),
    "one locality of the paper": cit(locality="paper"),
    "one locality removed": assign("box_cit.0", locality=None),
    "SyncBatchNorm": nn.SyncBatchNorm.convert_sync_batchnorm,
    "frozen BatchNorm": replace(NORM, lambda: FrozenBatchNorm2d(C)),
    "GroupNorm": replace(NORM, lambda: nn.GroupNorm(4, C)),
    "BatchNorm with no weights": replace(NORM, lambda: LevelBatchNorm(C, affine=False)),
    "one BatchNorm in eval": change(NORM, nn.Module.eval),
    "one momentum": assign(NORM, momentum=0.5),
    "one BatchNorm's eps": assign(NORM, eps=0.1),
    "cumulative averages": each(LevelBatchNorm, momentum=None),
    "untracked statistics": each(LevelBatchNorm, track_running_stats=False),
    "removed statistics": torch.func.replace_all_batch_norm_modules_,
    "tied streams": lambda model: setattr(model, "box_cit", model.class_cit),
    "tied in depth": tie_in_depth,
    "tied buffer": tie(NORM, "box_cit.0.locality.batch_norms.2", "running_mean"),
    "buffers in one memory": share_memory,
    "LoRA": change("dat.0", adapt),
    "pruning": change("dat.0.project", prune_and_train),
    "weight norm": change("box_cit.0.feed_forward.expand", parametrizations.weight_norm),
    "spectral norm": change("box_position", parametrizations.spectral_norm),
    "quantised weight": change("box_cit.0.attention.project", round_weight),
    "sparse weight": change("box_cit.0.attention.query", make_sparse),
    "forward on the instance": change("dat.0.project", doubling("forward")),
    "convolution on the instance": change("box_position", doubling("_conv_forward")),
    "attention on the instance": change("box_cit.0.attention", doubling("attend")),
}
HARMLESS = {
    "nothing": lambda model: None,
    "eval": nn.Module.eval,
    "frozen parameters": lambda model: model.dat.requires_grad_(False),
    "every BatchNorm in eval": each(LevelBatchNorm, training=False),
    "every eps": each(nn.LayerNorm, eps=0.1),
    "tied weights": tie("box_cit.0.attention.query", "class_cit.0.attention.query", "weight"),
    "a repeated DAT block": lambda model: model.dat.append(model.dat[0]),
    "another stripe": assign("dat.0", stripe=2),
    "a hook on the tower": lambda model: model.register_forward_hook(lambda *_: None),
}


@pytest.fixture(scope="module")
def stock():
    torch.manual_seed(0)
    with using_threads(1):  # The tensors are too small to share out.
        yield tower(deformable=False).double()


def results(stock, alter, backend):
    torch.manual_seed(0)
    model = copy.deepcopy(stock)
    alter(model)
    levels = [level.double().requires_grad_() for level in pyramid(FOLDING, batch=1)]
    with use_backend(backend):
        classes, boxes = model(levels)
    sum(x.sin().sum() for x in classes + boxes).backward()
    gradients = [x.grad for x in (*levels, *model.parameters())]
    tensors = [*classes, *boxes, *gradients, *model.buffers()]
    return torch.cat([x.flatten().double() for x in tensors if x is not None])


def assert_gives_the_eager_results(stock, alter):
    actual, expected = (results(stock, alter, form) for form in ("fused", "eager"))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("name", ALTERATIONS)
def test_an_alteration_takes_effect(stock, name):
    assert_gives_the_eager_results(stock, ALTERATIONS[name])


@pytest.mark.parametrize("name", HARMLESS)
def test_what_the_fused_form_honours_does_not_stop_it(stock, name):
    assert_gives_the_eager_results(stock, HARMLESS[name])
    model = copy.deepcopy(stock).float()
    HARMLESS[name](model)
    assert "level_outer" in operators_run(model, pyramid(FOLDING))


@pytest.mark.parametrize("deformable", [True, False])
@pytest.mark.parametrize("locality", ["released", "paper", None])
@pytest.mark.parametrize("flag", [True, False])
def test_every_option_is_recognised(deformable, locality, flag):
    flags = dict.fromkeys(["cab", "cross_task", "normalize", "final_norm"], flag)
    with torch.device("meta"):
        assert UniHead(C, deformable=deformable, locality=locality, **flags).recognises_itself()


HOOKS = ["forward_pre", "forward", "full_backward_pre", "full_backward"]


@pytest.mark.parametrize("kind", HOOKS)
def test_a_hook_on_any_layer_is_noticed(kind):
    model = tower(final_norm=True)
    for name, layer in model.named_modules():
        if layer is not model and not isinstance(layer, nn.ModuleList):
            with getattr(layer, f"register_{kind}_hook")(lambda *_: None):
                assert not model.recognises_itself(), name
    assert model.recognises_itself()


@pytest.mark.filterwarnings("ignore:For backward hooks to be called")
@pytest.mark.parametrize("kind", HOOKS)
def test_global_hooks_see_every_layer(stock, kind, monkeypatch):
    # Registering a backward hook sets this for good.
    monkeypatch.setattr(every_module, "_global_is_full_backward_hook", None)

    def layers_seen(backend):
        seen = []
        register = getattr(every_module, f"register_module_{kind}_hook")
        with register(lambda layer, *_: seen.append(type(layer).__name__)):
            results(stock, HARMLESS["nothing"], backend)
        return sorted(seen)

    assert layers_seen("fused") == layers_seen("eager")


@pytest.mark.parametrize("kind", [nn.Linear, FeedForward])
def test_a_forward_replaced_on_the_class_takes_effect(stock, kind, monkeypatch):
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda layer, x: forward(layer, x).tanh())
    assert_gives_the_eager_results(stock, HARMLESS["nothing"])


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_dynamic_quantisation():
    model = torch.ao.quantization.quantize_dynamic(tower().eval(), {nn.Linear})
    assert not {"linear", "feed_forward"} & operators_run(model, pyramid(SHAPES))


def test_the_other_blocks_of_an_altered_tower_still_fuse():
    model = tower(num_cit=0)
    model.box_position = nn.Identity()
    assert "feed_forward" in operators_run(model, pyramid(SHAPES))


def test_parameters_that_are_lent_still_fuse():
    model = tower()
    lent = {name: 2 * parameter for name, parameter in model.named_parameters()}
    call = functools.partial(torch.func.functional_call, model, lent)
    assert "feed_forward" in operators_run(lambda levels: call((levels,)), pyramid(SHAPES))


@pytest.mark.parametrize("name", ["nothing", "tied streams", "tied buffer", "dilated position"])
def test_the_compiler_decides_the_same(name):
    model = tower(0, 1, num_stems=0).double()
    (ALTERATIONS | HARMLESS)[name](model)

    def decide(x):
        return x + model.recognises_itself()

    torch.compiler.reset()
    compiled = torch.compile(decide, backend="eager", fullgraph=True)
    assert compiled(torch.zeros(())) == (name == "nothing")


def test_a_wide_linear_layer_is_a_linear_layer():
    layer, x = WideLinear(8, 8), torch.randn(64, 8)
    with pytest.raises(RuntimeError, match="same dtype"):
        layer(x.long())
    round_weight(layer)
    torch.testing.assert_close(layer(x), nn.Linear.forward(layer, x))
