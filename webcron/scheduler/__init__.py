"""The web worker's side: whether anything is due, starting a runner, status and control."""
