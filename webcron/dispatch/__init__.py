"""Starting passes: for a hit, the timer or a queued run."""
