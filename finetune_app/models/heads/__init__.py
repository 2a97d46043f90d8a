"""Our own heads, which take the place of a library's classifier."""
