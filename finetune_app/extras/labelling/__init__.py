"""The page to label in, for `suggest` and for a run's suspect labels."""
