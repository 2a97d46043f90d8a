# Any transformers image model, as in model.name=google/vit-base-patch16-224, or a local folder
library: huggingface
