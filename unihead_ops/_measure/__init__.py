"""What the self-check and the benchmarks share: clocks, and the machine's description."""
