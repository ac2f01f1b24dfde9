"""What every suite uses: contenders, peers, inputs, the measurement, and the results file."""

from benchmarks.harness.measurement import OURS, Benchmark, Contender, Pass, Settings, measure

__all__ = ["OURS", "Benchmark", "Contender", "Pass", "Settings", "measure"]
