"""The public ops: one file for each family, and the argument forms that they share."""

from roicomp.ops.box_arguments import apply_box_op

__all__ = ["apply_box_op"]
