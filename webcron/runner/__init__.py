"""The detached process that runs one pass. It imports little, as every pass waits for that."""
