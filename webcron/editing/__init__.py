"""Changing the tasks file: from the dashboard, or by importing another scheduler's jobs."""
