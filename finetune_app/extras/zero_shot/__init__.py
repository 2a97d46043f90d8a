"""A model from the names of its classes, with no labelled image."""
