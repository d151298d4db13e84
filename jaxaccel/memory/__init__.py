"""`fit_memory`: choosing what a backward pass saves, and what it recomputes."""
