"""What a model predicts: its loss, its metrics and its answers."""
