"""Build a backbone, find its stages, and cut it between them."""
