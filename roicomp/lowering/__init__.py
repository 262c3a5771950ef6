"""From `roi` to `taps` to plain scalar loops."""
