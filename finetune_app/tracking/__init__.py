"""Where a run's events go: events.jsonl, the console and W&B."""
