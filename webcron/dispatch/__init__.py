"""Starting runners: for a hit, a manual or queued run, and in the waker."""
