"""Backups: writing one, and restoring one into a store."""
