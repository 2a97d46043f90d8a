"""Build a run's parts from its config, and connect them."""
