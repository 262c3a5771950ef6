"""Recording tensor ops: each function checks its operands, and adds one or more nodes to a trace."""
