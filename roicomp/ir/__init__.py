"""The toolkit for writing lowerings and passes: a builder, a scalar DSL, loop rewrites, analyses and text."""
