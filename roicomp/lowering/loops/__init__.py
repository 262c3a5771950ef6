"""The parts of `to_loops`: plans as tables, gather and scatter as loops, and accurate gradients."""
