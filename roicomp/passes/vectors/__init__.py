"""Vectorisation, and the coalescing of the gathers that it makes."""
