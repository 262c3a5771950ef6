"""The driver, which takes a program through its stages, and the views of what it did."""
