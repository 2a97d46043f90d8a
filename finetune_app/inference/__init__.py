"""Use a model folder: load, predict, evaluate and export."""
