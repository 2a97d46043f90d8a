"""A student learns from a trained teacher: its answers, and which images they may be for."""
