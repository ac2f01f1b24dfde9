"""Linear layers, and the matrix multiplications behind them, by each device's fastest route."""

from unihead_ops.ops.tower.linear.op import linear

__all__ = ["linear"]
