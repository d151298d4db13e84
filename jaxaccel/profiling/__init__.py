"""`profile`: the measured time of a function, by layer."""
