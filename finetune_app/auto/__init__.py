"""The choices that a run makes by measuring: its model, and the phases that fit the time."""
