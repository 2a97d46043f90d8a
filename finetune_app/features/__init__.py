"""The frozen trunk: where a model can be cut, and the cache of its activations."""
