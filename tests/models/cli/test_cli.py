import io
import json
import subprocess
import sys
from importlib.metadata import version

import pytest
from PIL import Image

from tests.models.samples import coco_document, status_of, unihead, write_coco, write_voc
from unihead_models import create_model, list_models

COMMANDS = ["data", "train", "eval", "predict", "export", "models", "flops"]


def test_help_imports_nothing_heavy():
    script = f"""
import contextlib, sys
from unihead_models.cli import main
for command in [[], *([name] for name in {COMMANDS})]:
    with contextlib.suppress(SystemExit):
        main([*command, "--help"])
sys.exit(sorted({{"torch", "numpy", "PIL", "matplotlib"}} & set(sys.modules)) or 0)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Usage") == len(COMMANDS) + 1


TRAIN = "train gfl_unihead_r18 --from-scratch --data data"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train gfl_unihed_r18", "unknown model"),
        ("train gfl_r18 --data nowhere", "nowhere does not exist"),
        ("train gfl_r18 --data data/train", "Found no data set"),
        ("train gfl_r18 --data data/train/im0.png", "im0.png is not valid JSON"),
        ("train gfl_r18 --data data --weights gone.pth", "gone.pth does not exist"),
        ("train gfl_r18 --data data --weights junk.pth", "junk.pth"),
        (f"{TRAIN} --weights junk.pth", "not both"),
        (f"{TRAIN} --epochs 0", "--epochs"),
        (f"{TRAIN} --lr nan", "--lr must be above 0"),
        (f"{TRAIN} --image-size 0 64", "--image-size takes sides of 1 to 8192"),
        (f"{TRAIN} --image-size 8000 8000", "a short side of up to 4096"),
        (f"{TRAIN} --batch-size 10000000", "up to 4,096 images"),
        (f"{TRAIN} --accumulate 10000000", "up to 4,096 images"),
        (f"{TRAIN} --workers 10000", "--workers"),
        (f"{TRAIN} --max-detections 0", "--max-detections"),
        (f"{TRAIN} -o num_dat=10000000", "num_dat must be at most 100"),
        (f"{TRAIN} -o num_dat", "KEY=VALUE"),
        (f"{TRAIN} -o num_dats=1", "num_dats"),
        (f"{TRAIN} -o num_dat=two", "num_dat"),
        (f"{TRAIN} -o num_dat=-1", "num_dat"),
        (f"{TRAIN} --val-split dev", "no split 'dev'"),
        (f"{TRAIN} --device cpu --precision 16", "needs a CUDA device"),
        (f"{TRAIN} --out junk.pth", "a run needs a folder"),
        (f"{TRAIN} --out junk.pth/run", "Cannot write"),
        ("eval --data data", "either a RUN or --detections"),
        ("eval data --data data", "it is not a run"),
        ("eval junk.pth --data data", "--model"),
        ("eval junk.pth --model gfl_unihead_r50 --data data", "junk.pth"),
        ("eval --detections gone.json --data data", "Cannot read gone.json"),
        ("eval --detections data/annotations/instances_val.json --data data", "must be a list"),
        ("eval data --data data --plot curves.doc", "a plot is a .png"),
        ("eval gone --data data --results junk.pth/results.json", "Cannot write"),
        ("eval gone --data data --plot junk.pth/curves.png", "Cannot write"),
        ("eval gone --data data --plot data/val/im0.png", "one of the data set's images"),
        ("data data --sheet data/val/im0.png", "one of the data set's images"),
        ("predict gone data/val --out found --threshold nan", "--threshold"),
        ("predict gone data/val --out found", "gone does not exist"),
        ("export gone model.onnx", "gone does not exist"),
        ("data data --sheet sheet.doc", "use a suffix"),
        ("data data --sheet sheet.blp", "use a suffix"),
        ("flops yolo", "yolo"),
        ("flops gfl_r18 -o colour=red", "colour"),
        ("tarin", "No such command"),
    ],
)
def test_a_mistake_gets_a_message(monkeypatch, capsys, tmp_path, command, message):
    monkeypatch.chdir(tmp_path)
    write_coco(tmp_path / "data")
    (tmp_path / "junk.pth").write_text("not a checkpoint")
    outcome = unihead(capsys, *command.split())
    assert outcome.status in (1, 2)
    assert message in outcome.err


def test_data_reports_counts_and_problems_and_draws_a_sheet(capsys, tmp_path):
    document = coco_document(classes=["[red]cat", "dog", "yak"])
    document["annotations"][0]["iscrowd"] = 1
    document["annotations"][2]["bbox"][2] = 0
    write_coco(tmp_path, document)
    summary = json.loads(unihead(capsys, "data", tmp_path, "--json").out)
    assert summary["splits"]["val"] == {
        "images": 5,
        "images_without_objects": 2,
        "objects": 4,
        "crowd": 1,
        "difficult": 0,
        "masks": True,
        "classes": {"[red]cat": 3, "dog": 1, "yak": 0},
    }
    outcome = unihead(capsys, "data", tmp_path, "--sheet", tmp_path / "sheet.png")
    assert all(text in outcome.out for text in ("[red]cat", "1, in im1.png", "no objects: yak"))
    assert Image.open(tmp_path / "sheet.png").width > 4 * 400


def test_data_shows_two_years_of_splits(capsys, tmp_path):
    write_coco(tmp_path, splits=["val2014", "val2017"])
    summary = json.loads(unihead(capsys, "data", tmp_path, "--json").out)
    assert (list(summary["splits"]), summary["problems"]) == (["val2014", "val2017"], [])


def test_data_names_every_bad_image(capsys, tmp_path):
    write_voc(tmp_path)
    for name in ("im1.png", "im4.png"):
        image = tmp_path / "JPEGImages" / name
        image.write_bytes(image.read_bytes()[:70])
    outcome = unihead(capsys, "data", tmp_path)
    assert (outcome.status, outcome.out.count("im1.png"), outcome.out.count("im4.png")) == (1, 1, 1)


def test_names_that_the_terminal_cannot_encode(monkeypatch, tmp_path):
    write_voc(tmp_path, classes=["猫", "dog"])
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii"))
    assert status_of("data", tmp_path) == 0
    assert rb"\u732b" in written.getvalue()


def test_version(capsys):
    assert unihead(capsys, "--version")[:2] == (0, f"unihead-ops {version('unihead-ops')}\n")


def test_models_lists_the_names(capsys):
    assert unihead(capsys, "models").out.split() == list(list_models())


def test_flops_counts_the_model_that_the_options_describe(capsys):
    command = ["flops", "atss_unihead_r18", "-o", "num_dat=1", "--json", "--image-size"]
    small, large = (json.loads(unihead(capsys, *command, side, 128).out) for side in (128, 256))
    model = create_model("atss_unihead_r18", num_dat=1)
    assert small["parameters"] == sum(p.numel() for p in model.parameters() if p.requires_grad)
    assert large["macs"] / small["macs"] == pytest.approx(2, rel=0.02)
