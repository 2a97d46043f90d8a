"""Features that use a trained model: distillation, the review of a run, and suggestions."""
