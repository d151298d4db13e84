"""Output for people: tables, plots, progress bars and warnings."""
