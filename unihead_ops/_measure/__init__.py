"""What the self-check and the benchmarks share: inputs, clocks, and the machine's description."""
