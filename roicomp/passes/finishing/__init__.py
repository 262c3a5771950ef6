"""What follows every schedule: the rare paths that bound rounding and memory."""
