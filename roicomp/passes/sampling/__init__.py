"""Passes that know what a gather is: they order its boxes, place its plan and separate its axes."""
