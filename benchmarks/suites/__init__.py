"""A suite is a function that yields benchmarks. `python -m benchmarks` runs them by name."""
