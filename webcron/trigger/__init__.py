"""Only for a server that was started before the upgrade from release 0.1.0."""
