"""`finetune-app suggest`: the images that are most worth labelling."""
