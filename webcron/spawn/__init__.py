"""Starting detached processes."""
