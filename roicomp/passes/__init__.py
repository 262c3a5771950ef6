"""The scheduling passes. Each is an ordinary xDSL pass; schedules/registry.py lists them."""
