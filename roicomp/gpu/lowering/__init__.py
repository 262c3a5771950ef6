"""The GPU's own lowering to loops: small plans, and gradients that gather."""
