"""Devices, what they can do, and moving and keeping arrays for them."""
