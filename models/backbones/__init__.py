"""Backbones, all from timm."""

from unihead_models.backbones.base import Backbone, BackboneOptions, Freezing
from unihead_models.backbones.catalog import BACKBONES, backbone_class, create_backbone, is_backbone

__all__ = [
    "BACKBONES",
    "Backbone",
    "BackboneOptions",
    "Freezing",
    "backbone_class",
    "create_backbone",
    "is_backbone",
]
