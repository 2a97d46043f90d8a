"""Save, load and keep the checkpoints of a run."""
