"""From the `loops` stage to LLVM IR and machine code. Knows no ROI op and no schedule."""
