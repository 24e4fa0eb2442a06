"""Progress on the terminal, log files and experiment trackers."""
