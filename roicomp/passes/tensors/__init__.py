"""Passes on the taps stage, which decide what is stored and what is computed where it is read."""
