"""What detectors are built from: anchors, assigners, losses, necks and post-processing."""
