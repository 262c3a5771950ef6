import ctypes

import llvmlite.binding as llvm
import pytest
from llvmlite import ir

from roicomp.backend.builder import Builder
from roicomp.backend.numbers import I64, POINTER
from roicomp.runtime.kernel import linker


def sum_of_quotients():
    """For i below n and j below m, the sum of (x[(i + j + 2) * stride] + n * m) // (n / m)."""
    module = ir.Module("test", ir.Context())
    function = ir.Function(module, ir.FunctionType(I64, [POINTER, I64, I64, I64]), "f")
    builder, (x, n, m, stride), made = Builder(function.append_basic_block("entry")), function.args, {}

    def row(i, total):
        def element(j, total):
            made["product"], made["quotient"] = builder.mul(n, m), builder.sdiv(n, m)
            made["address"] = builder.address(x, I64, [(builder.add(j, i), stride), (I64(2), stride)])
            term = builder.add(builder.load(made["address"], typ=I64), made["product"])
            return [builder.add(total, builder.sdiv(term, made["quotient"]))]

        return builder.counted_loop("j", [I64(0), m, I64(1)], [total], element)

    builder.ret(*builder.counted_loop("i", [I64(0), n, I64(1)], [I64(7)], row))
    return module, made


def test_invariants_leave_their_loops_unless_they_could_trap():
    _, made = sum_of_quotients()
    assert [made[name].parent.name for name in ("product", "quotient", "address")] == ["i.entry", "j", "j"]
    row = made["address"].pointer
    assert (row.parent.name, row.pointer.parent.name) == ("j.entry", "i.entry")


@pytest.mark.parametrize(("n", "m"), [(0, 3), (4, 0), (-1, -1), (1, 1), (7, 3)])
def test_loops_carry_their_values_for_any_count(n, m):
    jit, module = linker(), sum_of_quotients()[0]
    module.triple = llvm.get_process_triple()
    library = llvm.JITLibraryBuilder().add_ir(module).export_symbol("f").link(jit, f"sum {n} {m}")
    function = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, *[ctypes.c_int64] * 3)(library["f"])
    x = (ctypes.c_int64 * 64)(*(k * k for k in range(64)))
    terms = [(x[(i + j + 2) * 3] + n * m) // (n // m) for i in range(n) for j in range(m)]
    assert function(x, n, m, 3) == 7 + sum(terms)
