"""Delivering alerts. Which alerts there are is decided in `core`."""
