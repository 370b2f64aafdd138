"""What an owner sees and does, from the command line or the dashboard."""
