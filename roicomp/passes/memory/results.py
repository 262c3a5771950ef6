"""Writing a gradient straight to its results, for passes that sum each pixel within one tile."""

from xdsl.ir import SSAValue

from roicomp.ir.analysis import function_around, nests_of
from roicomp.ir.effects import read_in, roots_of, written_in
from roicomp.ir.rewriting import replace
from roicomp.ir.roles import role_of
from roicomp_dialects import simd


def is_rounded(nest: simd.NestOp) -> bool:
    """Whether a scatter adds to wide sums, which a later nest rounds to the results."""
    others = nests_of(function_around(nest))
    return any(role_of(other) == "round" and read_in(other) <= written_in(nest) for other in others)


def take_over_results(nest: simd.NestOp, image: simd.ImageOp) -> list[SSAValue]:
    """Delete the nests that clear and round the sums that `nest` adds to. Gives each batch's result.

    The caller must then start its tiles at zero, and write every pixel of those results.
    """
    results = list(image.batches)
    for k, sums in enumerate(image.batches):
        for other in nests_of(function_around(nest)):
            if role_of(other) == "clear" and written_in(other) == roots_of(sums):
                replace(other)
            elif role_of(other) == "round" and read_in(other) == roots_of(sums):
                (results[k],) = written_in(other)
                replace(other)
    return results
