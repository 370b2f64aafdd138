"""The detached process that runs a pass. It imports little, because each pass waits for that."""
