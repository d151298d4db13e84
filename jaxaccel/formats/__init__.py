"""Packed weights: what the formats are, how their bits are laid out, and how floats become them."""
