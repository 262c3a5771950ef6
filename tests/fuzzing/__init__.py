"""Seeded generators of programs, schedules and inputs, and the harness that checks kernels on them."""
