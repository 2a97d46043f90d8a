"""Training one model: the schedule, the step, the loop, the trunk cache and checkpoints."""
