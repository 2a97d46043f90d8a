"""Looking at a trained run: wrong labels, near-duplicates, and where the model looks."""
