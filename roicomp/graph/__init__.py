"""The graph that tracing records and the compiler takes. It needs no xDSL."""
