"""`install` and `python -m unihead_ops run`. They change a whole process, so each has its own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from unihead_ops.compat import _run

ROOT = Path(__file__).parents[2]
CHECK = """
import torch
from tests.compat.checks import launched_kernels

def check(model, operator, expected=None):
    x = torch.ones(2, 4, 5, 7).cumsum(3).sin()
    with launched_kernels() as kernels:
        output = model(x)
    assert any(operator in name for name in kernels) if operator else not kernels, model
    if expected is not None:
        torch.testing.assert_close(output, expected, atol=1e-4, rtol=1e-4, check_stride=True)
    return output
"""


@pytest.fixture
def python(tmp_path):
    def run(files, *arguments, status=0):
        for name, text in {"check.py": CHECK, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text))
        path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
        result = subprocess.run(
            [sys.executable, *arguments],
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": path},
            capture_output=True,
            text=True,
        )
        assert result.returncode == status, result.stderr
        return result

    return run


def test_after_the_imports(python):
    files = {
        "groundingdino/__init__.py": "",
        "groundingdino/ms_deform_attn.py": """
            try:
                from groundingdino import _C
            except ImportError:
                pass
            """,
        "basicsr/ops/dcn/__init__.py": "from .deform_conv import modulated_deform_conv",
        "basicsr/ops/dcn/deform_conv.py": """
            import torch
            modulated_deform_conv = type("OnlyOnGpus", (torch.autograd.Function,), {}).apply
            """,
        "impostor.py": "def ms_deform_attn_core_pytorch(a, b): return a + b",
        "_ext.py": "def something_else(): pass",
        "DCNv4.py": "class DCNv4: is_the_users = True",
        "DCNv3.py": "dcnv3_forward = its_own = None",
        "main.py": """
            import pickle, sys, torch, unihead_ops
            import basicsr.ops.dcn, groundingdino.ms_deform_attn, impostor, DCNv3
            from check import check
            from tests.compat import foreign

            styles = [x for x in foreign.STYLES if x not in (foreign.PixelsLast, foreign.Ragged)]
            models = {style(): foreign.STYLES[style] for style in styles}
            before = [check(model, None) for model in models]
            unihead_ops.install()
            unihead_ops.install()
            for (model, operator), expected in zip(models.items(), before):
                check(model, operator, expected)
                check(pickle.loads(pickle.dumps(model)), operator, expected)
                check(unihead_ops.accelerate(model), operator, expected)
            compiled = torch.compile(foreign.ByKeyword(), backend="eager", fullgraph=True)
            check(compiled, "deform_conv")

            assert groundingdino.ms_deform_attn._C.ms_deform_attn_forward
            offset, mask = torch.zeros(2, 2, 5, 7), torch.ones(2, 1, 5, 7)
            convolve, weight = basicsr.ops.dcn.modulated_deform_conv, torch.ones(1, 4, 1, 1)
            check(lambda x: convolve(x, offset, mask, weight, None, 1, 0, 1, 1, 1), "deform_conv")
            assert impostor.ms_deform_attn_core_pytorch(1, 2) == 3

            import _ext, DCNv4
            assert _ext.something_else and not hasattr(_ext, "dcn_v2_forward")
            assert DCNv4.DCNv4.is_the_users
            assert DCNv3.dcnv3_forward and DCNv3.its_own is None
            assert not {"mmcv", "detectron2", "ultralytics"} & set(sys.modules)
            """,
    }
    warnings = python(files, "main.py").stderr
    assert warnings.count("install left impostor.ms_deform_attn_core_pytorch alone") == 1


def test_an_unmodified_script(python):
    files = {
        "repo/check.py": CHECK,
        "repo/detrex/__init__.py": "",
        "repo/DCNv3.so": "compiled for another machine",
        "repo/DCNv4/__init__.py": "raise AssertionError('needs a GPU')",
        "repo/DCNv4/functions/dcnv4_func.py": "",
        "repo/detectron2/evaluation/fast_eval_api.py": """
            from detectron2 import _C
            COCOeval, COCOeval_opt = "pycocotools", "compiled"
            """,
        "repo/dcnv3_func.py": """
            import DCNv3, pkg_resources
            version = float(pkg_resources.get_distribution("DCNv3").version)
            """,
        "repo/train.py": """
            import multiprocessing, sys
            import MultiScaleDeformableAttention

            def work():
                assert MultiScaleDeformableAttention.ms_deform_attn_forward

            if __name__ == "__main__":
                worker = multiprocessing.get_context("spawn").Process(target=work)
                worker.start()

                import _ext, dcnv3_func
                from detrex import _C
                from DCNv4.modules.dcnv4 import DCNv4
                from detectron2.evaluation.fast_eval_api import COCOeval_opt
                from check import check
                from tests.compat import foreign

                assert _ext.dcn_v2_forward and _C.dcnv3_forward and _C.ms_deform_attn_backward
                assert dcnv3_func.version == 1.1 and dcnv3_func.DCNv3.dcnv3_backward
                assert sys.modules.get("pkg_resources") is not dcnv3_func.pkg_resources
                assert COCOeval_opt == "pycocotools"
                check(foreign.ByKeyword(), "deform_conv")
                check(foreign.LevelList(), "deform_attn")
                check(lambda x: DCNv4(4, group=1)(x.flatten(2).mT, (5, 7)), "dcnv3")
                worker.join()
                print(worker.exitcode, *sys.argv[1:])
                sys.exit(7)
            """,
    }
    command = "-m", "unihead_ops", "run", "repo/train.py", "--help", "--", "a b"
    assert python(files, *command, status=7).stdout == "0 --help -- a b\n"


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork server")
def test_a_fork_servers_workers(python):
    script = """
        import multiprocessing, multiprocessing.spawn
        import MultiScaleDeformableAttention

        if __name__ == "__main__":
            # Older Pythons look for the script under this key, and so never find it to preload.
            prepare = multiprocessing.spawn.get_preparation_data
            multiprocessing.spawn.get_preparation_data = lambda name: {
                **prepare(name), "main_path": __file__
            }
            worker = multiprocessing.get_context("forkserver").Process(target=print, args=["ran"])
            worker.start()
            worker.join()
        """
    assert python({"train.py": script}, "-m", "unihead_ops", "run", "train.py").stdout == "ran\n"


@pytest.mark.parametrize(("argv", "message"), [([], "required: SCRIPT"), (["no.py"], "no file")])
def test_run_needs_a_script(argv, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        _run.main(argv)
    assert message in capsys.readouterr().err
