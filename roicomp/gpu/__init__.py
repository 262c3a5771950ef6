"""The lowering that suits a GPU: plans that threads build together, and gradients with no scatter."""
