"""`finetune-app compare`: whether a new model is better than an old one, and where."""
