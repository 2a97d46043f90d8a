"""Phases, their triggers and their learning rates: pure functions over JSON-able state."""
