"""Training: the plan, one step, the loop, its checkpoints and its listeners."""
