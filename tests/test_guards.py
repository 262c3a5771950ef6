"""Guards against the ways in which a compiler can merely seem to work."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import llvmlite
import llvmlite.binding as llvm
import numpy as np
import pytest
from xdsl.dialects import arith
from xdsl.irdl import irdl_op_definition
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

import roicomp as rc
import roicomp_dialects
from roicomp import extend
from roicomp.lowering.geometry import GEOMETRIES
from roicomp.runtime import cache, installation, launch_cache
from roicomp.trace import execution
from tests.support import SIZE, assert_close, noise, random_corners

PACKAGE, DIALECTS = (Path(package.__file__).parent for package in (rc, roicomp_dialects))
PLAIN = rc.Schedule()
X = np.arange(6, dtype="float32")


def python(code, **variables):
    environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
    return subprocess.check_output([sys.executable, "-P", "-c", code], env=environment, text=True).split()


def test_the_interpreter_runs_without_the_compiler():
    loaded = python(
        "import sys, numpy as np, roicomp as rc\n"
        "f = rc.grad(lambda x: rc.roi_align(x, [[0, 0, 2, 2]], 2).sum())\n"
        "rc.interpret(f)(np.ones((1, 1, 3, 3)))\n"
        "print(*sys.modules)"
    )
    assert "roicomp.reference" in loaded
    arithmetic = {"roicomp.lowering.taps.formulas", "roicomp.lowering.to_taps", "roicomp.lowering.geometries"}
    assert not {*arithmetic, "roicomp.passes", "roicomp.backend", "llvmlite"} & set(loaded)


def test_the_ir_shown_is_the_ir_that_runs(rng):
    @rc.jit
    def head(x, boxes):
        return rc.roi_align(x, boxes, SIZE, 1.0, 2) * 0.375

    arrays = noise(rng, (2, 19, 7, 9)), random_corners(rng, 13, (2, 19, 7, 9)).astype("float32")
    lowered, expected = head.lower(*arrays), head(*arrays)
    assert_close(expected, rc.interpret(head)(*arrays))
    for stage in ("roi", "taps", "loops"):
        resumed = rc.parse(lowered.as_text(stage), variant=lowered.variant)
        np.testing.assert_array_equal(resumed.compile()(*arrays), expected, err_msg=stage)
    # The earlier stages are edited in test_text.py. This is the text after the default schedule.
    edited = rc.parse(lowered.as_text("loops").replace("3.750000e-01", "0.75"))
    np.testing.assert_array_equal(edited.compile()(*arrays), 2 * expected)


def test_the_default_schedule_is_nothing_but_its_passes():
    align, specs = rc.jit(rc.roi_align), (rc.Spec((None, 8, None, None)), rc.Spec((None, 5)), SIZE)
    default = align.lower(*specs)
    replayed = align.lower(*specs, schedule=rc.Schedule.parse(str(default.schedule)))
    assert replayed.as_text("loops") == default.as_text("loops")
    assert "vector<" in default.as_text("loops")
    assert "vector<" not in align.lower(*specs, schedule=PLAIN).as_text("loops")


@pytest.fixture
def restart(tmp_path, monkeypatch):
    """An empty cache folder, and a function that empties the caches in memory, as a new process would."""

    def forget():
        for memo in (cache._environment, cache._slot, execution.kernel_for):
            memo.cache_clear()
        launch_cache._launches.clear()

    monkeypatch.setenv("ROICOMP_CACHE_DIR", str(tmp_path / "cache"))
    forget()
    yield forget
    forget()


def test_a_warm_start_needs_no_xdsl_until_the_source_changes(tmp_path):
    for package in (PACKAGE, DIALECTS):
        shutil.copytree(package, tmp_path / package.name)

    def relu():
        code = (
            "import sys, numpy as np, roicomp as rc; print(*rc.relu(np.array([-2.0])), 'xdsl' in sys.modules)"
        )
        return python(code, PYTHONPATH=tmp_path, ROICOMP_CACHE_DIR=tmp_path / "cache")

    assert relu() == ["0.0", "True"]
    assert relu() == ["0.0", "False"]
    for edited in ("roicomp/passes/loops/tile.py", "roicomp_dialects/syntax.py"):
        with (tmp_path / edited).open("a") as file:
            file.write("# edited\n")
        assert relu() == ["0.0", "True"], edited


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (llvmlite, "__version__", "0.0"),
        (installation, "xdsl_release", lambda: "xdsl-0.0.dist-info"),
        (llvm, "get_host_cpu_name", lambda: "another"),
        (llvm, "get_host_cpu_features", lambda: SimpleNamespace(flatten=lambda: "+another")),
    ],
    ids=["llvmlite", "xdsl", "cpu", "features"],
)
def test_the_cache_key_covers_versions_and_the_cpu(restart, monkeypatch, owner, name, value):
    for _ in range(2):
        rc.relu(X)
        assert len(cache.entries()) == 1
        restart()
    monkeypatch.setattr(owner, name, value)
    rc.relu(X)
    assert len(cache.entries()) == 2


def test_the_cache_key_covers_the_schedule_and_the_target(restart):
    relu = rc.jit(rc.relu)
    for count, lanes in [(1, 2), (2, 4), (2, 2)]:
        rc.jit(relu, schedule=PLAIN.vectorize("d0", lanes))(X)
        assert len(cache.entries()) == count
    baseline = "cpu:sse2" if llvm.get_process_triple().startswith("x86") else "cpu:neon"
    relu.lower(X, schedule=PLAIN.vectorize("d0", 2), target=baseline).compile()
    assert len(cache.entries()) == 3


def test_the_cache_key_covers_what_a_users_pass_does(restart):
    def edition(replacement):
        @dataclass(frozen=True)
        class Mine(ModulePass):
            name = "mine"

            def apply(self, ctx, module):
                for op in [op for op in module.walk() if isinstance(op, arith.SubfOp)]:
                    Rewriter.replace_op(op, replacement(*op.operands))

        return rc.jit(lambda x: x - 3, schedule=PLAIN.then(Mine()))

    np.testing.assert_array_equal(edition(arith.AddfOp)(X), X + 3)
    restart()
    np.testing.assert_array_equal(edition(arith.MulfOp)(X), X * 3)


def test_the_cache_key_covers_a_users_geometry(restart, monkeypatch):
    @irdl_op_definition
    class FirstPixelOp(extend.BoxOp):
        name = "test.first_pixel"

    class FirstPixel(extend.Separable):
        def along(self, span, p, u):
            return extend.Sample(1, [(0, extend.constant(weight, span.start.type))])

    monkeypatch.setitem(GEOMETRIES, FirstPixelOp, FirstPixel)
    for weight in (2, 3):
        restart()
        result = extend.apply_box_op(FirstPixelOp, np.ones((1, 1, 2, 2), "float32"), [[0, 0, 1, 1]], 1)
        assert result.item() == weight**2


def test_new_sizes_and_scales_compile_at_most_three_variants(restart, rng):
    sizes = [(1, 1, 1, 1), (2, 7, 13, 40), (3, 90, 70, 2), (1, 1, 50, 0), (5, 30, 1, 300), (1, 200, 300, 1)]
    for images, height, width, count in sizes:
        shape = (images, 6, height, width)
        x, boxes = noise(rng, shape), random_corners(rng, count, shape).astype("float32")
        scale = rng.uniform(0.1, 1)
        assert_close(rc.roi_align(x, boxes, SIZE, scale), rc.interpret(rc.roi_align)(x, boxes, SIZE, scale))
    assert 1 <= len(cache.entries()) <= 3


def test_two_instances_of_a_plain_pass_get_their_own_kernels():
    from xdsl.dialects import arith
    from xdsl.dialects.builtin import FloatAttr, f64
    from xdsl.passes import ModulePass

    class SetConstants(ModulePass):
        name, stage = "set-constants", "roi"

        def __init__(self, values):
            vars(self)["values"] = values

        def apply(self, ctx, module):
            for op in module.walk():
                if isinstance(op, arith.ConstantOp) and op.result.type == f64:
                    op.value = FloatAttr(self.values[0], f64)

    for value in (3.0, 5.0):
        double = rc.jit(lambda a: a * 2, schedule=rc.Schedule().then(SetConstants([value])))
        assert double(np.ones(1, np.float32)) == value
