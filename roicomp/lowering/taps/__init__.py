"""The parts of `to_taps`: a lowering for each family of ops."""
