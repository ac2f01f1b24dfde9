"""The parts of Deformable DETR and TSST."""
