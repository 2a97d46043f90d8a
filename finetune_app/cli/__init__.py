"""The commands. Only this package knows Hydra, and it imports torch as late as it can."""
