library: huggingface
name: facebook/dinov2-small
