"""Build a pretrained model under a new head, find its stages, and store it. Start at `build`."""
