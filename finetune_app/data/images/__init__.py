"""From an image file or array to the model's input."""
