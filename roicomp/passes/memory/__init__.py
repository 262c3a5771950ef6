"""Passes that move data: staging tiles, expanding their copies, prefetching and streaming."""
