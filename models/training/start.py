"""The weights that a run starts from: ImageNet's, a trained detector's, its own, or none."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from unihead_models.detectors.base import Detector
from unihead_models.errors import UserError
from unihead_models.storage.card import ModelCard, card_of
from unihead_models.storage.weights import (
    BEST_WEIGHTS,
    LAST_WEIGHTS,
    copy_weights,
    load_checkpoint,
    read_card,
)
from unihead_models.training.checkpoint import Checkpoint, card_in


def from_imagenet(card: ModelCard) -> Detector:
    """Build the detector on a backbone that timm downloads, or finds in its cache."""
    try:
        return card.build(pretrained_backbone=True)
    except UserError:
        raise
    except Exception as error:  # The hub's clients raise their own types, which vary by version.
        raise UserError(
            f"Cannot fetch the ImageNet weights of {card.name}'s backbone: {error} "
            "Without a network, use --weights or --from-scratch."
        ) from error


def from_detector(card: ModelCard, path: Path) -> Detector:
    """Build the detector from a trained one. Its class layers start afresh for other classes."""
    source = load_checkpoint(path, card.name, card.options)
    trained = card_of(source)
    card = replace(card, options=trained.options | card.options)
    model = card.build()
    tensors = source.state_dict()
    if trained.classes != card.classes:
        # The class layers are those whose shapes follow the number of classes.
        fresh = model.state_dict()
        wider = replace(card, classes=[*card.classes, ""]).build().state_dict()
        tensors |= {key: value for key, value in fresh.items() if value.shape != wider[key].shape}
    copy_weights(tensors, model, path)
    return model


def from_checkpoint(card: ModelCard, checkpoint: Checkpoint, path: Path) -> Detector:
    """Build the detector as its run left it. What it started from need not exist any more."""
    stored = card_in(checkpoint, path)
    if stored is None:  # Format version 1 keeps a fine-tuned model's options only in its weights.
        for name in (BEST_WEIGHTS, LAST_WEIGHTS):
            with suppress(UserError):
                card = replace(card, options=read_card(path.with_name(name)).options)
    model = (stored or card).build()
    state = checkpoint["state_dict"].items()
    tensors = {k.removeprefix("model."): x for k, x in state if not k.startswith("average.")}
    copy_weights(tensors, model, path)
    return model
