"""Tools for looking at a program and trying schedules on it."""
