"""The parts of `to_roi`: building `roi` ops, and differentiating them."""
