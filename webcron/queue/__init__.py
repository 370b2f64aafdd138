"""The queue: runs that an app asks for, each one a row of a table."""
