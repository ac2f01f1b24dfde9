"""Backbones, all from timm."""
