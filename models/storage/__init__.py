"""What outlasts a process: weights, their cards, and the authors' checkpoints."""
