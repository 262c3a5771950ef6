"""The public ops: one file for each family, and the argument forms that they share."""

from roicomp.ops.sampling import apply_box_op

__all__ = ["apply_box_op"]
