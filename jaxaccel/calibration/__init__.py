"""Rounding weights against the inputs that they multiply, and choosing formats within a size."""
