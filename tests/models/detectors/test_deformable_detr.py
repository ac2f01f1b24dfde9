"""TSST's wirings, and its unsplit baseline against transformers' Deformable DETR."""

import re

import pytest
import torch
from torch import nn

from unihead_models import create_model
from unihead_models.detectors.factory import parse_name
from unihead_models.parts.transformer.layers import logit
from unihead_models.storage.released import released_keys

# From the released names to transformers'.
RENAMES = {
    r"^transformer\.": "model.",
    r"^input_proj": "model.input_proj",
    r"(encoder.*)norm1": r"\1self_attn_layer_norm",
    r"(encoder.*)norm2": r"\1final_layer_norm",
    r"norm1": "encoder_attn_layer_norm",
    r"norm2": "self_attn_layer_norm",
    r"norm3": "final_layer_norm",
    r"cross_attn": "encoder_attn",
    r"out_proj": "o_proj",
    r"linear(\d)": r"mlp.fc\1",
}


def lively(name, **options):
    """A model in which no weight is zero and no two predictors are alike."""
    model = create_model(name, 3, dropout=0.0, **options).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
    return model


def twin_in_transformers(model):
    transformers = pytest.importorskip("transformers")
    config = transformers.DeformableDetrConfig(
        backbone_config=transformers.TimmBackboneConfig(backbone="resnet18", out_indices=[2, 3, 4]),
        two_stage=True,
        with_box_refine=True,
        num_labels=model.num_classes,
        disable_custom_kernels=True,
    )
    twin = transformers.DeformableDetrForObjectDetection(config).eval()
    state = {}
    for ours, tensor in model.state_dict().items():
        (key,) = released_keys(parse_name(model.name), ours)
        for pattern, replacement in RENAMES.items():
            key = re.sub(pattern, replacement, key)
        if ours.startswith("backbone."):
            (prefix,) = [k for k in twin.state_dict() if k.endswith("layer1.0.conv1.weight")][:1]
            key = ours.replace("backbone.body.", prefix.removesuffix("layer1.0.conv1.weight"))
        if "in_proj_" in key:
            for part, third in zip("qkv", tensor.chunk(3), strict=True):
                state[key.replace("in_proj_", f"{part}_proj.")] = third
        elif "num_batches_tracked" not in key:
            state[key] = tensor
        if key.startswith(("class_embed", "bbox_embed")):
            state[f"model.decoder.{key}"] = tensor
    twin.load_state_dict(state)
    return twin


@torch.no_grad()
def test_agrees_with_transformers():
    model = lively("deformable_detr_r18")
    twin = twin_in_transformers(model)
    for sizes in ([(136, 150)], [(140, 168), (123, 141)]):
        batch = model.pack([torch.rand(3, *size) for size in sizes])
        mask = torch.zeros_like(batch.pixels[:, 0], dtype=torch.int64)
        for image, (height, width) in enumerate(sizes):
            mask[image, :height, :width] = 1
        theirs = twin(pixel_values=batch.pixels.contiguous(), pixel_mask=mask)
        queries, tokens = model.predict(batch)

        def check(ours, expected):
            torch.testing.assert_close(ours, expected, atol=2e-4, rtol=1e-4)

        check(tokens.logits[0], theirs.enc_outputs_class)
        check(tokens.boxes[0], theirs.enc_outputs_coord_logits.sigmoid())
        order = torch.cdist(theirs.pred_boxes, queries.boxes[-1], p=1).argmin(-1, keepdim=True)
        assert all(len(image.unique()) > 150 for image in order), "too many duplicate proposals"
        check(queries.boxes[-1].take_along_dim(order, 1), theirs.pred_boxes)
        check(queries.logits[-1].take_along_dim(order, 1), theirs.logits)


def test_inference_detects_what_training_predicts():
    """Without gradients it works in place, and regresses only the proposals that it keeps."""
    model, images = lively("tsst_r18"), [torch.rand(3, 140, 168), torch.rand(3, 123, 141)]
    queries, _ = model.predict(model.pack(images))
    with torch.no_grad():
        for found, logits in zip(model(images), queries.logits[-1], strict=True):
            expected = logits.sigmoid().flatten().topk(300).values
            torch.testing.assert_close(found["scores"], expected, atol=1e-5, rtol=1e-4)


def references_seen(model):
    """Runs a model, and gives its outputs and the boxes that each decoder's layers looked at."""
    seen = {"shared": [], "class": [], "box": []}
    for task, boxes in seen.items():
        for layer in getattr(model, f"{task}_decoder"):
            layer.register_forward_hook(
                lambda _, inputs, x, boxes=boxes: boxes.append((inputs[2][:, :, 0], x))
            )
    with torch.no_grad():
        return model.predict(model.pack([torch.rand(3, 40, 48)]))[0], seen


def test_the_papers_wiring_refines_layer_by_layer():
    model = lively("tsst_r18", num_shared=2, num_split=2, wiring="paper")
    outputs, seen = references_seen(model)
    refining = seen["shared"] + seen["box"]
    for index, (references, x) in enumerate(refining):
        expected = (model.predictors[index].regressor(x) + logit(references)).sigmoid()
        torch.testing.assert_close(outputs.boxes[index], expected)
        assert index == 0 or torch.equal(references, outputs.boxes[index - 1])
    for index, (references, x) in enumerate(seen["class"], 2):
        assert torch.equal(references, outputs.boxes[1])
        torch.testing.assert_close(outputs.logits[index], model.predictors[index].classifier(x))


@pytest.mark.parametrize(("shared", "split"), [(0, 2), (1, 3), (2, 0)])
def test_the_released_wiring_moves_only_the_box_decoder(shared, split):
    model = lively("tsst_r18", num_shared=shared, num_split=split)
    outputs, seen = references_seen(model)
    assert len(outputs.boxes) == shared + split
    proposals = (seen["shared"] + seen["class"])[0][0]
    assert all(torch.equal(boxes, proposals) for boxes, _ in seen["shared"] + seen["class"])
    expected = proposals
    for index, (references, x) in enumerate(seen["box"]):
        torch.testing.assert_close(references, expected)
        expected = (model.predictors[index].regressor(x) + logit(references)).sigmoid()


def test_initial_values():
    model = create_model("tsst_r18")
    first = model.predictors[0]
    for other in model.predictors[1:]:
        assert other is not first
        torch.testing.assert_close(other.state_dict(), first.state_dict())
    assert not first.regressor[-1].weight.any()
    torch.testing.assert_close(first.classifier.bias.sigmoid(), torch.full((80,), 0.01))
    assert model.level_embed.std().item() == pytest.approx(1, rel=0.1)
    layer = model.box_decoder[0]
    assert not layer.attention.sampling_offsets.weight.any()
    assert not model.neck[0].conv.bias.any()
    for weight in (
        layer.expand.weight,
        layer.self_attention.out_proj.weight,
        model.query_projection[0].weight,
        model.neck[3].conv.weight,
    ):
        xavier = nn.init.xavier_uniform_(torch.empty(weight.shape))
        assert weight.abs().max().item() == pytest.approx(xavier.max().item(), rel=0.01)
