"""Alerts: which ones are due, what they say, and their delivery."""
