"""Data-parallel training that sends fewer bytes, mixed precision, and ternary-aware layers."""
