"""Review a run: suspect labels, the learning curve and heat maps."""
