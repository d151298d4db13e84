"""Showing plain data to people."""
