"""Deciding how a program is accelerated, and building the result."""
