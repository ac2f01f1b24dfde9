"""Reads the machine code of the built CUDA library."""

import functools
import importlib.util
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from tests.compiled.triton_compiler import ARCHITECTURES, Compiled
from unihead_ops._backends.libraries import CUDA
from unihead_ops.ops.deform_conv.cuda import TILES

each_architecture = pytest.mark.parametrize("architecture", ARCHITECTURES)
each_type = pytest.mark.parametrize("element", ["__half", "__nv_bfloat16", "float"])
VECTOR_ATOMIC = r"REDG?\.E\.ADD\.F32x4"


@functools.cache
def library():
    try:
        specification = importlib.util.find_spec("unihead_ops._kernels.cuda.kernels")
    except ModuleNotFoundError:
        specification = None
    if specification is None:
        has_toolkit = shutil.which("nvcc") and os.environ.get("UNIHEAD_CUDA") != "0"
        assert not has_toolkit, "nvcc is here, yet the CUDA kernels were not built"
        pytest.skip("the CUDA kernels were not built")
    return specification.origin


def cuobjdump(architecture, *options):
    tools = pytest.importorskip("triton").knobs.nvidia
    command = [tools.cuobjdump.path, f"-arch=sm_{architecture}", *options, library()]
    environment = {**os.environ, "NVDISASM_PATH": str(Path(tools.nvdisasm.path).parent)}
    return subprocess.check_output(command, text=True, env=environment, stderr=subprocess.PIPE)


@functools.cache
def resources(architecture):
    """Each kernel's symbol and its use of resources, under a name such as `kernel<float,4>`."""
    found = re.findall(r"Function (\S+):\s+(.*)", cuobjdump(architecture, "--dump-resource-usage"))
    if not found:
        assert "TORCH_CUDA_ARCH_LIST" in os.environ, f"a default build has sm_{architecture}"
        pytest.skip(f"the library has no code for sm_{architecture}")
    signatures = subprocess.check_output(["c++filt", *dict(found)], text=True).splitlines()
    kernels = {}
    for (symbol, usage), signature in zip(found, signatures, strict=True):
        name = re.sub(r"^void|unihead::gpu::|\(anonymous namespace\)::| ", "", signature)
        numbers = {kind: int(number) for kind, number in re.findall(r"(\w+):(\d+)", usage)}
        kernels[name.partition("(")[0]] = symbol, numbers
    return kernels


def compiled(architecture, name):
    symbol, usage = resources(architecture)[name]
    return Compiled(
        name=name,
        key=symbol,
        programs=0,
        registers=usage["REG"],
        spilled_bytes=usage["STACK"] + usage["LOCAL"],
        shared_bytes=usage["SHARED"],
        sass=cuobjdump(architecture, "--dump-sass", "--function", symbol),
    )


@pytest.mark.parametrize("architecture", [75, *ARCHITECTURES])
def test_no_kernel_spills(architecture):
    usages = {name: usage for name, (_, usage) in resources(architecture).items()}
    assert len(usages) > 100
    assert [name for name, usage in usages.items() if usage["STACK"] or usage["LOCAL"]] == []


@pytest.mark.parametrize("architecture", [100, 120])
def test_a_default_build_has_machine_code_for_blackwell(architecture):
    library()
    nvcc = shutil.which("nvcc")
    if nvcc and f"sm_{architecture}" not in subprocess.getoutput(f"{nvcc} --list-gpu-code"):
        pytest.skip("this toolkit is older than the architecture")
    assert resources(architecture).keys() == resources(90).keys()


@each_architecture
def test_no_kernel_has_static_shared_memory(architecture):
    """So a static_assert and the emulator, which check the dynamic size, see all of it."""
    reserved_by_the_driver = 1024
    sizes = {usage["SHARED"] for _, usage in resources(architecture).values()}
    assert sizes <= {0, reserved_by_the_driver}


@each_architecture
@pytest.mark.parametrize("tile", TILES, ids=lambda tile: f"{tile.pixels}x{tile.outputs}")
@pytest.mark.parametrize(
    ("types", "instruction"),
    [("__half,__half", r"HMMA\.16816\.F32 "), ("__nv_bfloat16,float", r"HMMA\.16816\.F32\.BF16")],
    ids=["float16", "bfloat16"],
)
def test_the_convolution_runs_on_tensor_cores(architecture, tile, types, instruction):
    prefix = f"conv_gemm_kernel<{types},Tile<{tile.pixels},{tile.outputs},"
    (name,) = (name for name in resources(architecture) if name.startswith(prefix))
    rows, columns = map(int, name.removeprefix(prefix).split(",")[:2])
    kernel = compiled(architecture, name)
    assert kernel.count(instruction) * rows * columns == tile.pixels * tile.outputs * 64 // 2048
    assert kernel.count(r"LDGSTS\.E\.BYPASS[.\w]*\.128") > 0
    assert kernel.count(r"LDG\.E\.128") > 0
    assert kernel.has_16_byte_stores
    # A step's products are one run, which neither a branch nor a gather holds up.
    products = kernel.sass[kernel.sass.index("HMMA") : kernel.sass.rindex("HMMA")]
    assert not re.search(r"\b(BRA|BAR|LDG)\b", products)


@each_architecture
@each_type
@pytest.mark.parametrize(
    ("name", "stores", "atomics"),
    [
        ("conv_columns_kernel<WideChunk<{}>,float>", True, False),
        ("conv_sweep_kernel<WideChunk<{}>,float,float>", True, True),
        ("attn_forward_kernel<WideChunk<{}>,float,true,1>", True, False),
        ("attn_backward_kernel<WideChunk<{}>,float,false>", False, True),
        ("attn_scatter_kernel<WideChunk<{}>,float>", False, True),
    ],
)
def test_features_move_16_bytes_at_a_time(architecture, element, name, stores, atomics):
    kernel = compiled(architecture, name.format(element))
    assert kernel.has_16_byte_loads
    assert kernel.has_16_byte_stores == stores
    assert kernel.has_atomics == atomics
    assert (kernel.count(VECTOR_ATOMIC) > 0) == (atomics and architecture >= 90)
    assert kernel.count(r"ATOM\w*\.\S*CAS|LD\.|ST\.") == 0  # No retry loops, no generic addresses.
    assert not kernel.uses_tensor_cores  # So float32 never becomes TF32 here.


@pytest.mark.parametrize(
    "name",
    [
        "conv_sweep_kernel<NarrowChunk<float>,float,longlong>",
        "attn_scatter_kernel<NarrowChunk<__half>,longlong>",
    ],
)
def test_deterministic_sums_use_only_integer_atomics(name):
    kernel = compiled(90, name)
    assert kernel.count(r"REDG?\.E\.ADD\.64") == kernel.count(r"REDG?\.|ATOM") > 0


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_the_library_loads_without_a_driver_and_a_launch_raises():
    library()
    tokens = torch.zeros(1, 1, 8)
    with pytest.raises(RuntimeError, match="CUDA error: "):
        CUDA.launch("copy_tokens", target=tokens, source=tokens)
