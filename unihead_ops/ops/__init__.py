"""One folder for each operator: its checks, eager reference, registration and launch code."""
