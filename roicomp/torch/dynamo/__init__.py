"""Support for torch.compile, whose bytecode tracer records each of our calls as one node.

An op depends on its arguments alone. A jit function may read any state, so its node holds a `Recording`, and
its guard traces the function again and compares. A call that cannot be recorded breaks the graph.
"""
