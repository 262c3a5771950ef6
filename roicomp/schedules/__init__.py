"""Schedules: the sequences of passes that turn a plain nest into a fast one."""
