"""Checkpoint files in, models out."""
