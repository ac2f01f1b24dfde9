import json
import math
import shutil
import signal
from functools import partial

import pytest
import timm
import torch
from PIL import Image

from tests.models.samples import (
    CLASSES,
    HEIGHT,
    OBJECTS,
    WIDTH,
    coco_document,
    status_of,
    tiny_training,
    unihead,
    write_coco,
    write_images,
    write_voc,
    write_xml_files,
)
from tests.models.training.runs import read_log, write_times
from unihead_models import load
from unihead_models.data import shapes
from unihead_models.data.loading import Batch
from unihead_models.storage.weights import ModelCard
from unihead_models.training.recorder import Recorder
from unihead_models.training.start import from_detector
from unihead_models.training.task import DetectionTask

FAMILIES = ["retinanet", "freeanchor", "fcos", "atss", "gflv2", "reppoints", "faster_rcnn"]


def assert_finite_losses(run):
    assert all(math.isfinite(value) for epoch in read_log(run) for value in epoch.values())


def test_a_run_writes_its_settings_log_plot_and_weights(finished):
    settings = json.loads((finished / "settings.json").read_text())
    assert (settings["epochs"], settings["steps_per_epoch"], settings["classes"]) == (3, 3, CLASSES)
    log = read_log(finished)
    assert [(epoch["epoch"], epoch["step"]) for epoch in log] == [(1, 3), (2, 6), (3, 9)]
    assert log[0]["loss"] == pytest.approx(sum(log[0][f"loss_{n}"] for n in ("cls", "bbox", "dfl")))
    assert log[0]["learning_rate"] == pytest.approx(settings["learning_rate"])
    assert Image.open(finished / "progress.png").width > 500
    card = load(finished).card
    assert (card.classes, card.image_size, card.options["num_cit"]) == (CLASSES, (HEIGHT, WIDTH), 1)


def test_from_scratch_nothing_is_frozen(finished):
    trained = load(finished / "last.safetensors")
    torch.manual_seed(0)
    stem, initial = trained.backbone.body, trained.card.build().backbone.body
    assert 0 < (stem.conv1.weight - initial.conv1.weight).abs().max() < 0.01
    assert stem.bn1.num_batches_tracked == 9


def test_the_same_command_leaves_a_finished_run_alone(capsys, data, finished):
    before = write_times(finished)
    outcome = unihead(capsys, *tiny_training(data, finished))
    assert (outcome.status, write_times(finished)) == (0, before)
    assert "Finished" in outcome.err


def test_another_run_is_never_overwritten_unasked(capsys, tmp_path, data, finished):
    before = write_times(finished)
    outcome = unihead(capsys, *tiny_training(data, finished, "--seed", 1))
    assert "holds another run: its seed is 0, not 1" in outcome.err
    other = write_coco(tmp_path, objects=OBJECTS[::-1])
    assert "its train_set is" in unihead(capsys, *tiny_training(other, finished)).err
    assert (outcome.status, write_times(finished)) == (1, before)


def test_overwrite_replaces_only_a_runs_own_files(capsys, data, out):
    out.mkdir()
    (out / "log.csv").write_text("someone else's")
    (out / "notes.txt").write_text("mine")
    command = tiny_training(data, out, "--epochs", 1)
    assert "holds another run" in unihead(capsys, *command).err
    assert status_of(*command, "--overwrite") == 0
    assert (read_log(out)[0]["step"], (out / "notes.txt").read_text()) == (3, "mine")


def test_overwriting_keeps_the_weights_that_it_starts_from(
    monkeypatch, capsys, data, finished, out
):
    def stop(*_):
        raise KeyboardInterrupt

    shutil.copytree(finished, out, ignore=shutil.ignore_patterns("*.ckpt"))
    monkeypatch.setattr(Recorder, "on_train_epoch_start", stop)
    command = [word for word in tiny_training(data, out) if word != "--from-scratch"]
    handler = signal.getsignal(signal.SIGINT)
    outcome = unihead(capsys, *command, "--weights", out, "--overwrite")
    assert signal.getsignal(signal.SIGINT) == handler
    assert "Without --overwrite, the same command resumes" in outcome.err
    assert "also trained on" not in outcome.err
    assert sorted(file.name for file in out.iterdir()) == ["best.safetensors", "settings.json"]


@pytest.mark.parametrize("case", ["one file", "moved", "edited", "trainval"])
def test_eval_never_scores_the_training_images_unasked(capsys, tmp_path, out, case):
    data, splits = tmp_path / "data", []
    if case == "trainval":
        write_voc(data, splits=[])
        for name, stems in {"trainval": "im0 im1 im2", "val": "im0 im1", "test": "im4"}.items():
            (data / "ImageSets" / "Main" / f"{name}.txt").write_text(stems.replace(" ", "\n"))
        splits = ["--train-split", "trainval", "--val-split", "test"]
    else:
        write_images(data)
        (data / "labels.json").write_text(json.dumps(coco_document()))
    brief = ["--epochs", 1, "--batch-size", 4, "-o", "num_cit=0"]
    assert status_of(*tiny_training(data, out, *brief, *splits)) == 0
    if case == "moved":
        data = data.rename(tmp_path / "elsewhere")
    elif case == "edited":
        (data / "labels.json").write_text(json.dumps(coco_document(OBJECTS[::-1])))
    scored = json.loads(unihead(capsys, "eval", out, "--data", data, "--json").out)["images"]
    assert scored == (1 if case == "trainval" else 2)


def test_splits_that_share_images_are_reported(capsys, tmp_path, out):
    (write_voc(tmp_path) / "ImageSets" / "Main" / "val.txt").write_text("im0\nim3")
    outcome = unihead(capsys, *tiny_training(tmp_path, out, "-o", "colour=red"))
    assert "also trained on, which inflates the AP: 2." in outcome.err


def test_accumulation_and_mixed_precision(monkeypatch, data, out):
    passes = []

    def record(_, trainer, task, loss):
        passes.append(trainer.global_step)

    def check_type(module, inputs, output):
        assert output.dtype == (torch.bfloat16 if module.training else torch.float32)

    def watch(_, trainer, task):
        task.model.backbone.body.conv1.register_forward_hook(check_type)

    monkeypatch.setattr(Recorder, "on_before_backward", record)
    monkeypatch.setattr(Recorder, "on_fit_start", watch)
    flags = ["--accumulate", 2, "--precision", "bf16", "--image-size", 72, 96]
    assert status_of(*tiny_training(data, out, "--epochs", 1, *flags)) == 0
    assert passes == [0, 0, 1, 1, 2, 2]
    assert_finite_losses(out)


def test_only_the_images_move_to_the_device():
    batch = Batch([0], [torch.zeros(3, 4, 4)], [{"boxes": torch.zeros(0, 4)}])
    moved = DetectionTask.transfer_batch_to_device(None, batch, torch.device("meta"), 0)
    assert (moved.images[0].is_meta, moved.targets[0]["boxes"].is_cpu) == (True, True)


def test_the_best_weights_are_the_best_epochs(monkeypatch, data, out):
    scores, weights = iter([0.2, 0.5, 0.3]), []

    def validate(task):
        weights.append(task.product.backbone.body.conv1.weight.clone())
        return {"AP": next(scores)}

    monkeypatch.setattr(DetectionTask, "validate", validate)
    assert status_of(*tiny_training(data, out)) == 0
    assert torch.equal(load(out).backbone.body.conv1.weight, weights[1])
    assert torch.equal(load(out / "last.safetensors").backbone.body.conv1.weight, weights[2])


@pytest.mark.parametrize("model", [*(f"{name}_unihead_r18" for name in FAMILIES), "tsst_r18"])
def test_every_family_trains_through_empty_batches(monkeypatch, tmp_path, out, model):
    def every_parameter_has_a_gradient(_, trainer, task):  # DDP would hang or fail otherwise.
        assert not [n for n, p in task.named_parameters() if p.requires_grad and p.grad is None]

    monkeypatch.setattr(Recorder, "on_after_backward", every_parameter_has_a_gradient)
    objects = [OBJECTS[3], [], []]  # One of the two batches is empty, and there are no dogs.
    data = write_coco(tmp_path, objects=objects)
    assert status_of(*tiny_training(data, out, "--epochs", 1, model=model)) == 0
    assert_finite_losses(out)


def test_one_class_in_a_plain_folder(capsys, tmp_path, out):
    write_voc(tmp_path)
    write_xml_files(data := tmp_path / "JPEGImages", classes=["$x$", "$x$"])
    outcome = unihead(capsys, *tiny_training(data, out, "--epochs", 1, model="gfl_r18"))
    assert "validating on a fixed fifth held out" in outcome.err
    assert_finite_losses(out)
    figures = json.loads(unihead(capsys, "eval", out, "--data", data, "--json").out)
    assert (figures["images"], list(figures["per_class"])) == (2, ["$x$"])


def test_mask_rcnn_trains_and_is_scored_on_masks(capsys, tmp_path, out):
    document = coco_document(OBJECTS[:3])
    run_lengths = {"size": [HEIGHT, WIDTH], "counts": [400, 900, HEIGHT * WIDTH - 1300]}
    document["annotations"][2]["segmentation"] = run_lengths
    data = write_coco(tmp_path, document)
    assert status_of(*tiny_training(data, out, "--epochs", 1, model="mask_rcnn_unihead_r18")) == 0
    assert_finite_losses(out)
    assert read_log(out)[0]["loss_mask"] > 0
    results, picture = tmp_path / "results.json", data / "val" / "im0.png"
    figures = json.loads(
        unihead(capsys, "eval", out, "--data", data, "--json", "--results", results).out
    )
    assert figures["mask_AP"] == pytest.approx(read_log(out)[0]["mask_AP"], abs=1e-6)
    assert json.loads(results.read_text())[0]["segmentation"]["size"] == [HEIGHT, WIDTH]
    assert status_of("predict", out, picture, "--out", tmp_path / "found", "--threshold", 0) == 0


def test_mask_rcnn_refuses_boxes_alone(capsys, tmp_path, out):
    outcome = unihead(capsys, *tiny_training(write_voc(tmp_path), out, model="mask_rcnn_r18"))
    assert "mask_rcnn_r18 needs masks, but 'train' has only boxes" in outcome.err


@pytest.mark.parametrize(("kept", "started"), [(0, False), (60, True)])
def test_a_bad_image_stops_the_run_with_its_name(capsys, tmp_path, out, kept, started):
    image = write_coco(tmp_path) / "train" / "im3.png"
    image.write_bytes(image.read_bytes()[:kept])
    outcome = unihead(capsys, *tiny_training(tmp_path, out))
    assert (outcome.status, out.exists()) == (1, started)
    assert str(image) in outcome.err.splitlines()[-1]


@pytest.mark.parametrize("classes", [CLASSES, ["dog", "cat"], ["ant", "bee", "cow"]])
def test_fine_tuning_restarts_only_the_class_layer(finished, classes):
    source = load(finished).state_dict()
    model = from_detector(ModelCard("gfl_unihead_r18", classes, (96, 128)), finished)
    changed = [key for key, value in model.state_dict().items() if not value.equal(source[key])]
    sizes = [len(model.state_dict()[key]) for key in changed]
    assert sizes == ([] if classes == CLASSES else [len(classes)] * 2)  # a weight and a bias
    assert (model.classes, model.card.image_size) == (classes, (96, 128))


def test_no_network_is_a_plain_error(monkeypatch, capsys, data, out):
    def offline(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr(timm.models._builder, "load_pretrained", offline)
    outcome = unihead(capsys, "train", "gfl_r18", "--data", data, "--out", out)
    assert "Cannot fetch the ImageNet weights" in outcome.err
    assert not out.exists()


def test_with_no_data_it_trains_on_generated_shapes(monkeypatch, out):
    monkeypatch.setattr(shapes, "write_shapes", partial(shapes.write_shapes, train=4, val=2))
    brief = ["--from-scratch", "--epochs", 1]
    assert status_of("train", "--out", out, *brief) == 0
    assert load(out).classes == ["circle", "square", "triangle"]


@pytest.mark.slow
def test_the_first_run_learns_the_shapes(out):
    assert status_of("train", "--out", out) == 0
    assert read_log(out)[-1]["AP50"] > 0.8


@pytest.mark.slow
def test_compiling_gives_the_same_first_loss(data, tmp_path):
    for name, flags in (("eager", []), ("compiled", ["--compile"])):
        once = ["--epochs", 1, "--batch-size", 5, "-o", "drop_path=0", "--precision", 32, *flags]
        assert status_of(*tiny_training(data, tmp_path / name, *once)) == 0
    eager, compiled = (read_log(tmp_path / name)[0]["loss"] for name in ("eager", "compiled"))
    assert compiled == pytest.approx(eager, rel=1e-3)
    assert load(tmp_path / "compiled").classes == CLASSES
