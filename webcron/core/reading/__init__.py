"""From the bytes of a tasks file to tasks. A pass loads this only when the file has changed."""
