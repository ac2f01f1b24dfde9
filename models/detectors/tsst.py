"""TSST: two-stage Deformable DETR, with its last decoder layers split by task."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Literal

import torch
from torch import Tensor, nn

from unihead_models.backbones.base import Backbone, Freezing
from unihead_models.detectors.base import (
    Detector,
    Losses,
    PaperRecipe,
    ShortRecipe,
    full_precision,
)
from unihead_models.detectors.released_keys import TSST_FORM
from unihead_models.parts.boxes import clip, from_centres
from unihead_models.parts.inputs import ImageBatch, Objects, Target, constant
from unihead_models.parts.layers import WIDTH, conv_block, flatten_levels
from unihead_models.parts.losses import mean_over_processes
from unihead_models.parts.postprocess import (
    Detections,
    Limits,
    best_pairs,
    gather_boxes,
    thin_out,
)
from unihead_models.parts.transformer.fused import apply_each, stack_of
from unihead_models.parts.transformer.geometry import TokenLayout, sine_code
from unihead_models.parts.transformer.layers import (
    LEVELS,
    DecoderLayer,
    EncoderLayer,
    Predictor,
    corrected,
    logit,
    xavier,
)
from unihead_models.parts.transformer.set_loss import set_losses
from unihead_ops.nn.linear import WideLinear

QUERIES = 300
_ENCODER_LAYERS = 6

Wiring = Literal["released", "paper"]


@dataclass(frozen=True)
class SetPredictions:
    """Float32 logits, and `(centre, size)` boxes over each image's size."""

    logits: Tensor  # (outputs, B, N, classes)
    boxes: Tensor  # (outputs, B, N, 4)


class TSST(Detector):
    """The Task Specific Split Transformer.

    Args:
        num_shared: Decoder layers that serve both tasks.
        num_split: The layers of the class decoder, and of the box decoder, that follow them.
        wiring: With `"paper"`, each layer refines the boxes of the one before. With `"released"`,
            every output corrects the proposals, and only the box decoder moves its references.
        dropout: In the encoder and the decoders.
    """

    freezing = Freezing(early_stages=False, norm_affine=True)
    size_multiple = 1
    limits = Limits(QUERIES, min_score=0)
    paper_recipe = PaperRecipe(2e-4, batch_size=8, epochs=50, gradient_clip=0.1, follows_detr=True)
    short_recipe = ShortRecipe(max_rate_gain=1.5, gradient_clip=0.1, options={"dropout": 0.0})
    takes_tower = False
    released = TSST_FORM

    def __init__(
        self,
        backbone: Backbone,
        num_classes: int,
        *,
        num_shared: int = 3,
        num_split: int = 3,
        wiring: Wiring = "released",
        dropout: float = 0.1,
    ) -> None:
        super().__init__(backbone, num_classes)
        if min(num_shared, num_split) < 0 or num_shared + num_split == 0:
            raise ValueError(
                "num_shared and num_split must be at least 0, and not both 0; "
                f"got {num_shared} and {num_split}"
            )
        if not 0 <= dropout < 1:
            raise ValueError(f"dropout must be at least 0 and below 1; got {dropout}")
        self.wiring = wiring
        self.neck = nn.ModuleList(conv_block(c, 1, norm=True, bias=True) for c in backbone.channels)
        self.neck.append(conv_block(backbone.channels[-1], 3, stride=2, norm=True, bias=True))
        self.level_embed = nn.Parameter(torch.randn(LEVELS, WIDTH))
        self.encoder = nn.ModuleList(EncoderLayer(dropout) for _ in range(_ENCODER_LAYERS))
        self.token_projection = _normed_linear(WIDTH)
        self.query_projection = _normed_linear(2 * WIDTH)
        self.shared_decoder = nn.ModuleList(DecoderLayer(dropout) for _ in range(num_shared))
        self.class_decoder = nn.ModuleList(DecoderLayer(dropout) for _ in range(num_split))
        self.box_decoder = nn.ModuleList(DecoderLayer(dropout) for _ in range(num_split))
        # One for each decoder output, and a last one for the encoder's tokens.
        first = Predictor(num_classes)
        self.predictors = nn.ModuleList(
            copy.deepcopy(first) for _ in range(num_shared + num_split + 1)
        )

    def _predictor(self, index: int) -> Predictor:
        predictor = self.predictors[index]
        assert isinstance(predictor, Predictor)
        return predictor

    def encode(self, batch: ImageBatch) -> tuple[Tensor, TokenLayout]:
        """The `(B, S, WIDTH)` memory."""
        maps = self.backbone(batch.pixels)
        levels = [project(x) for project, x in zip(self.neck, [*maps, maps[-1]], strict=True)]
        layout = TokenLayout(levels, batch)
        memory = flatten_levels(levels, WIDTH)
        position = layout.position_code(self.level_embed)
        references = layout.on_each_level(layout.centres)
        run = stack_of(self.encoder, position, None, layout)
        for layer in self.encoder:
            memory = run(layer, memory, references)
        return memory, layout

    def _proposers(self, memory: Tensor, layout: TokenLayout) -> tuple[Tensor, Tensor]:
        """The state from which each token proposes an object, and the logits of its prior box."""
        priors = layout.priors()
        # This covers the padding too, whose centres lie beyond 1.
        unusable = ((priors <= 0.01) | (priors >= 0.99)).any(-1, keepdim=True)
        states = self.token_projection(memory.masked_fill(unusable, 0))
        return states, logit(priors).masked_fill(unusable, math.inf)

    def propose(self, memory: Tensor, layout: TokenLayout) -> SetPredictions:
        """A class and a box from every token."""
        (states, priors), predictor = self._proposers(memory, layout), self._predictor(-1)
        return SetPredictions(predictor.logits(states)[None], predictor.boxes(states, priors)[None])

    def _best_tokens(self, logits: Tensor) -> Tensor:
        # A query finds one object at most. They have no weights of their own, so any count works.
        count = torch.sym_min(max(QUERIES, self.limits.max_detections), logits.shape[1])
        return logits[:, :, 0].topk(count).indices

    def _best_proposals(self, memory: Tensor, layout: TokenLayout) -> Tensor:
        """The boxes that become queries. Only the losses need the other tokens'."""
        (states, priors), predictor = self._proposers(memory, layout), self._predictor(-1)
        best = self._best_tokens(predictor.logits(states))
        states = states.gather(1, best[..., None].expand(-1, -1, WIDTH))
        return predictor.boxes(states, gather_boxes(priors, best)).detach()

    def decode(self, proposals: Tensor, memory: Tensor, layout: TokenLayout) -> SetPredictions:
        """Every decoder output, for one query on each `(B, N, 4)` proposal."""
        code = sine_code(proposals).flatten(2).to(self.level_embed.dtype)
        position, x = self.query_projection(code).chunk(2, -1)
        layers = chain(self.shared_decoder, self.class_decoder, self.box_decoder)
        run = stack_of(layers, position, memory, layout)
        class_x = box_x = x
        references, shared = proposals, len(self.shared_decoder)
        class_references = box_references = layout.on_each_level(references)
        class_states, box_states, refined = [], [], []
        for index, layer in enumerate(chain(self.shared_decoder, self.box_decoder)):
            if index < shared:
                class_x = box_x = run(layer, box_x, box_references)
            else:
                class_x = run(self.class_decoder[index - shared], class_x, class_references)
                box_x = run(layer, box_x, box_references)
            class_states.append(class_x)
            box_states.append(box_x)
            if self.wiring == "paper":
                refined.append(self._predictor(index).boxes(box_x, logit(references)))
                references = refined[-1].detach()
            elif shared <= index < shared + len(self.box_decoder) - 1:
                # The released code counts from 0 again here, and so borrows an earlier predictor.
                with torch.no_grad():
                    references = self._predictor(index - shared).boxes(box_x, logit(references))
            else:
                continue
            box_references = layout.on_each_level(references)
            if index < shared:
                class_references = box_references

        predictors = [self._predictor(index) for index in range(len(box_states))]
        logits = apply_each([x.classifier for x in predictors], class_states).float()
        if refined:
            return SetPredictions(logits, torch.stack(refined))
        corrections = apply_each([x.regressor for x in predictors], box_states)
        return SetPredictions(logits, corrected(logit(proposals), corrections))

    def predict(self, batch: ImageBatch) -> tuple[SetPredictions, SetPredictions]:
        """The predictions of the decoder's queries, and of the encoder's tokens."""
        memory, layout = self.encode(batch)
        tokens = self.propose(memory, layout)
        best = self._best_tokens(tokens.logits[0])
        return self.decode(gather_boxes(tokens.boxes[0].detach(), best), memory, layout), tokens

    def losses(self, batch: ImageBatch, objects: Objects, targets: Sequence[Target]) -> Losses:
        queries, tokens = self.predict(batch)
        objects = replace(objects, boxes=objects.boxes / batch.extents.repeat(1, 2)[:, None])
        count = constant(sum(objects.counts), batch.extents.device)
        count = mean_over_processes(count).clamp(min=1)
        with full_precision(batch.pixels):
            sums = set_losses(queries.logits, queries.boxes, objects, (tokens.logits, tokens.boxes))
        suffixes = [*(f"_{index}" for index in range(len(queries.logits) - 1)), "", "_enc"]
        names = [name + suffix for name in sums for suffix in suffixes]
        return dict(zip(names, torch.cat([*sums.values()]) / count, strict=True))

    def detections(self, batch: ImageBatch) -> list[Detections]:
        memory, layout = self.encode(batch)
        queries = self.decode(self._best_proposals(memory, layout), memory, layout)
        logits = self.limits.of_wanted_classes(queries.logits[-1])
        scores, index, labels = best_pairs(logits, self.limits.max_detections)
        # A CPU's sigmoid can round two equal logits apart, and no NMS follows to sort them.
        scores, order = scores.topk(scores.shape[1])
        index, labels = index.gather(1, order), labels.gather(1, order)
        boxes = from_centres(*gather_boxes(queries.boxes[-1], index).chunk(2, -1))
        boxes = clip(boxes * batch.extents.repeat(1, 2)[:, None], batch.extents)
        each = (
            {"boxes": boxes[image], "scores": scores[image], "labels": labels[image]}
            for image in range(len(boxes))
        )
        return [thin_out(found, self.limits) for found in each]


class DeformableDETR(TSST):
    """Zhu et al., "Deformable DETR", in two stages with box refinement: TSST with no split."""

    def __init__(
        self,
        backbone: Backbone,
        num_classes: int,
        *,
        num_shared: int = 6,
        wiring: Wiring = "paper",
        dropout: float = 0.1,
    ) -> None:
        super().__init__(
            backbone,
            num_classes,
            num_shared=num_shared,
            num_split=0,
            wiring=wiring,
            dropout=dropout,
        )


def _normed_linear(width: int) -> nn.Sequential:
    return nn.Sequential(xavier(WideLinear(width, width)), nn.LayerNorm(width))
