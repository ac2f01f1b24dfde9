"""Linear layers, and the matrix products behind them, by each device's fastest route."""

from unihead_ops.ops.linear.op import linear

__all__ = ["linear"]
