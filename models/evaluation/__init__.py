"""Scoring detections by COCO's and Pascal VOC's rules."""
