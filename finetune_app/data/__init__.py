"""From the user's files to batches: sources, the data check, the image store and augmentation."""
