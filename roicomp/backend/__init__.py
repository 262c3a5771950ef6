"""From the `loops` stage to LLVM IR and machine code. It knows no sampling op and no schedule."""
