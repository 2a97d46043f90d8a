"""Choose the backbone, the image size and the share of the data that suit the time."""
