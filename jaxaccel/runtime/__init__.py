"""Devices, what they can do, and moving arrays to and from them."""
