"""Passes that cut a nest into tasks and share those among threads."""
