"""The rules. Nothing here reads a clock, a file or the environment: time is an argument."""
