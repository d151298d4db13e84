"""Measured seconds by layer."""
