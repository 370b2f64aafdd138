"""One attempt and its process: starting it, holding it to its limit, and reading its result."""
