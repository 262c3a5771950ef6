"""The GPU passes one at a time, and proof that the simulator sees the mistakes that they could make."""

import re

import numpy as np
import pytest

import roicomp as rc
from roicomp.gpu.passes.blank_bad_boxes import BlankBadBoxes
from tests.gpu.simulator import KernelFault
from tests.support import (
    OPS,
    assert_close,
    in_layout,
    interpreted,
    noise,
    passes_checks,
    random_corners,
    random_map,
)

S = rc.Schedule()
TARGET = "cuda:sm_90"
SHAPE = (2, 7, 5, 11)
X, BOXES, GRAD = rc.Spec(SHAPE), rc.Spec([None, 5]), rc.Spec([None, 7, 2, 3])
STAGED = S.interchange("r", "p", "q", "c").stage_plan("r").pack("bins", at="r", inner="c")


@rc.jit
def forward(x, boxes):
    return rc.roi_align(x, boxes, (2, 3), 1.0, 2)


@rc.jit
def backward(grad, boxes):
    return rc.roi_align_backward(grad, boxes, SHAPE, 1.0, 2)


@rc.jit
def totals(x):
    return x.sum(axis=1), x.max(axis=1)


@pytest.fixture
def arrays(rng):
    return noise(rng, SHAPE), random_corners(rng, 5, SHAPE).astype("float32")


def simulate(driver, lowered, *arrays):
    return lowered.compile()(*map(driver.cupy.asarray, arrays))


@pytest.fixture
def file_check(tmp_path):
    def check(lowered, stage, schedule, checks):
        """Apply a schedule, by way of its pipeline, to parsed text."""
        module = rc.parse(lowered.as_text(stage), schedule=S).source
        for each in rc.Schedule.parse(str(schedule)):
            each.apply(None, module)
        module.verify()
        (tmp_path / "checks").write_text(checks)
        assert passes_checks(tmp_path / "checks", str(module))

    return check


def test_gpu_map_ir(file_check):
    checks = """
        CHECK:      simd.parallel {{.*}}axis = "r", threads = 32
        CHECK:        %tile = simd.alloc
        CHECK:        simd.barrier
        CHECK:        simd.threads {{.*}}axis = "p*q*c"
        CHECK:          memref.store {{.*}}, %tile
        CHECK:        simd.barrier
        CHECK:        simd.threads {{.*}}axis = "copy"
        CHECK:          memref.store
    """
    mapping = S.gpu_map("p", "q", "c", blocks="r", size=32)
    file_check(forward.lower(X, BOXES, schedule=STAGED), "loops", mapping, checks)


def test_stage_plan_ir(file_check):
    checks = """
        CHECK-LABEL: label = "align"
        CHECK:         %own_pixels = simd.alloc
        CHECK-NEXT:    simd.copy {{.*}} to(%own_pixels)
        CHECK:         scf.for %c
        CHECK-NOT:       memref.load %pixels
        CHECK:           memref.load %own_pixels
    """
    file_check(forward.lower(X, BOXES, schedule=S), "loops", S.stage_plan(), checks)


def test_own_output_ir(file_check):
    checks = """
        CHECK-NOT:   label = "clear"
        CHECK:       label = "masks"
        CHECK:       scf.for %y_o
        CHECK:         simd.clear %tile
        CHECK:         scf.for %r
        CHECK:           scf.if
        CHECK:             memref.store {{.*}}, %tile
        CHECK:         simd.copy
        CHECK:       axis = "y_o", kind = "parallel"
    """
    file_check(backward.lower(GRAD, BOXES, schedule=S), "loops", S.own_output(2, 4, 4), checks)


def test_blank_bad_boxes_ir(file_check):
    checks = """
        CHECK: %[[BLANKED:[0-9]+]] = roi.select
        CHECK: %[[BOXES:[0-9]+]] = roi.cast %[[BLANKED]]
        CHECK: roi.align %x boxes(%[[BOXES]])
    """
    file_check(forward.lower(X, BOXES, schedule=S), "roi", S.then(BlankBadBoxes()), checks)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"), [("align", "float16"), ("max", "float32"), ("ps_align", "float64")]
)
def test_own_output_on_the_cpu_keeps_every_bit(rng, name, dtype):
    shape = OPS[name].shape(3, 5, 7, 11)
    arrays = noise(rng, (70, 5, 2, 3), dtype), random_map(rng, shape, dtype), random_corners(rng, 70, shape)

    def gradient(grad, x, boxes):
        return rc.vjp(OPS[name].bind(), x, boxes, argnums=0)[1](grad)[0]

    owned = S.fuse().own_output(3, 4, 4).parallelize("n", "y_o", "x_o")
    results = [rc.jit(gradient, schedule=schedule)(*arrays).tobytes() for schedule in (S.fuse(), owned)]
    assert results[0] == results[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "schedule",
    [
        S,
        S.gpu_map("r", "c", "p", "q", size=7),
        S.gpu_map("q", blocks="r", size=2),
        S.tile("c", 4)
        .interchange("r", "c_o", "p", "q", "c_i")
        .vectorize("c_i")
        .gpu_map("p", "q", blocks="r"),
        S.gpu_map("j", blocks=("r", "c"), size=3, on="align"),
        STAGED.gpu_map("p", "q", "c", blocks="r", size=5),
        STAGED.parallelize("r"),
    ],
    ids=[
        "one_thread",
        "flat",
        "serial_loops_in_a_block",
        "masked_lanes",
        "taps_shared",
        "staged",
        "cpu_threads",
    ],
)
def test_schedules_agree_on_awkward_sizes(driver, arrays, schedule):
    assert eval(repr(schedule)) == schedule
    result = simulate(driver, forward.lower(*arrays, schedule=schedule, target=TARGET), *arrays)
    assert_close(result.get(), interpreted(forward, *arrays))


@pytest.mark.parametrize("length", [1, 4, 103])
def test_threads_share_a_reduction(driver, rng, length):
    x = noise(rng, (3, length))
    schedule = S.gpu_map("k0", blocks="d0", size=5)
    lowered = totals.lower(rc.Spec([None, None]), schedule=schedule, target=TARGET)
    for actual, expected in zip(simulate(driver, lowered, x), interpreted(totals, x)):
        assert_close(actual.get(), expected)


def test_mapped_text_resumes(driver, arrays):
    arrays = in_layout(np.tile(arrays[0], (1, 2, 1, 1)), "channels_last"), arrays[1]
    lowered = forward.lower(*arrays, target=TARGET)
    assert "threads share c_o*r:" in lowered.loop_nest() and "barrier" in lowered.loop_nest()
    for stage in ("roi", "taps", "loops"):
        resumed = rc.parse(lowered.as_text(stage), target=TARGET)
        assert_close(simulate(driver, resumed, *arrays).get(), interpreted(forward, *arrays))


@pytest.mark.parametrize(
    ("f", "schedule", "message"),
    [
        (backward, S.gpu_map("c", blocks="r"), "two iterations may add to the same pixel. Apply own-output"),
        (backward, S.tile("c", 2).own_output(4, 4, 4), "have been rewritten. Apply this first"),
        (forward, S.own_output(4, 4, 4), "apply own-output to a gradient"),
        (forward, S.fuse().then(BlankBadBoxes()), "works on the roi stage"),
        (forward, S.place_plan().stage_plan(), "must read a short table"),
        (forward, S.stage_plan("j"), "must read a short table"),
        (forward, S.gpu_map("p", blocks="c"), "must be the outermost loops"),
        (forward, S.gpu_map("c", "q", blocks="r"), "must be neighbours"),
        (forward, S.gpu_map("c", blocks="r").gpu_map("p"), "already shared out"),
        (forward, S.place_plan().gpu_map("c", blocks="r"), "Use stage-plan"),
        (forward, S.tile("c", 4).pack("maps", at="c_o").gpu_map("c_i", blocks="r"), "must have a fixed size"),
        (backward, S.own_output(64, 64, 4).gpu_map("c_i", blocks="n"), "at most 49152 bytes"),
    ],
)
def test_refusals(f, schedule, message):
    with pytest.raises(rc.ScheduleError, match=message):
        f.lower(GRAD if f is backward else X, BOXES, schedule=schedule, target=TARGET)


def test_own_output_refuses_a_channel_count_that_is_not_known():
    text = """
    func.func @main(%x: tensor<?x?x?x?xf32>, %boxes: tensor<?x4xf32>, %batch: tensor<?xi32>, %s: tensor<f32>,
                    %size: tensor<?x?x0xui8>, %g: tensor<?x?x?x?xf32>) -> tensor<?x?x?x?xf32> {
      %dx = roi.align_any_size %x boxes(%boxes) batch(%batch) scalars(%s) params(%size) cotangent(%g)
          {padded = false, ratio = 2, aligned = true, mode = "avg", wrt = "maps"} : tensor<?x?x?x?xf32>
      func.return %dx : tensor<?x?x?x?xf32>
    }"""
    with pytest.raises(rc.Error, match="a fixed number of channels"):
        rc.parse(text, schedule=S.own_output(2, 2, 2))


def test_bad_options_and_targets(tmp_path):
    for bad in (lambda: S.gpu_map(), lambda: S.gpu_map("r", size=2048), lambda: S.own_output(0, 1, 1)):
        with pytest.raises(rc.ScheduleError):
            bad()
    with pytest.raises(rc.Error, match="cuda:sm_90"):
        totals.lower(X, target="cuda")
    with pytest.raises(rc.Error, match=r"simd\.threads"):
        totals.lower(X, schedule=S.gpu_map("d0")).compile()
    with pytest.raises(rc.Error, match="only CPU kernels"):
        totals.lower(X, target=TARGET).export(tmp_path / "totals")
    with pytest.raises(rc.IRError, match=r"outside any simd\.threads"):
        text = totals.lower(X, target=TARGET).as_text()
        rc.parse(text.replace("memref.store", "simd.barrier\nmemref.store"), target=TARGET)


def test_text_that_relies_on_a_cpus_checks_is_refused():
    for stage in ("taps", "loops"):
        with pytest.raises(rc.IRError, match="lowered for a CPU"):
            rc.parse(forward.lower(X, BOXES, schedule=S).as_text(stage), target=TARGET)
        rc.parse(forward.lower(X, BOXES, schedule=S, target=TARGET).as_text(stage), target=TARGET)


def test_a_large_softmax_gets_a_block_for_each_map():
    nest = rc.jit(rc.spatial_softmax).lower(rc.Spec((2, 17, 256, 256)), target=TARGET).loop_nest()
    assert nest.count("blocks of 1024 threads share n*f:") == 2


def test_a_forward_op_is_one_launch_with_no_workspace(driver, rng):
    x = noise(rng, (2, 24, 5, 11))
    arrays = list(map(driver.cupy.asarray, (x, random_corners(rng, 5, SHAPE).astype("float32"))))
    kernel = forward.lower(x, BOXES, target=TARGET).compile()
    kernel(*arrays)
    assert len(driver.launches) == 1 and kernel.workspace_size(*arrays) == 0


def test_a_gradients_scratch_does_not_grow_with_the_map(driver):
    def scratch(side):
        f = rc.jit(lambda g, boxes, x: rc.roi_align_backward(g, boxes, x.shape[:4]))
        arrays = np.empty((640, 3, 7, 7), "f4"), np.empty((640, 5), "f4"), np.empty((1, 3, side, side, 0))
        return f.lower(*arrays, target=TARGET).compile().workspace_size(*map(driver.cupy.asarray, arrays))

    assert scratch(4096) == scratch(2**16) < 640 * 256


@pytest.mark.slow
def test_every_benchmark_problem_lowers(monkeypatch):
    pytest.importorskip("torchvision")
    from benchmarks import gpu

    for problems, _ in gpu.SECTIONS.values():
        for label, problem in problems.items():
            if label != "box8":  # it has box's kernels
                assert "blocks of" in gpu.lower(problem, TARGET).loop_nest()


def without_barrier(number):
    def edit(text):
        found = list(re.finditer(r"call void @\"llvm.nvvm.barrier.*", text))
        assert len(found) == 2
        return text[: found[number].start()] + text[found[number].end() :]

    return edit


def barrier_in_a_branch(text):
    divergent = """%odd = call i32 @"llvm.nvvm.read.ptx.sreg.tid.x"()
        %skips = trunc i32 %odd to i1
        br i1 %skips, label %leave, label %wait
        wait:
        call void @"llvm.nvvm.barrier.cta.sync.aligned.all"(i32 0)
        br label %leave
        leave:
        ret void"""
    return text.replace("ret void", divergent)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (without_barrier(0), "race between threads|out of bounds"),
        (without_barrier(1), "race between threads"),
        (barrier_in_a_branch, "different barriers"),
        (lambda text: re.sub(r"call i32 @\S+\.ctaid\S+", "add i32 0, 0", text), "race between blocks"),
        (
            lambda text: text.replace('getelementptr float, ptr %"', 'getelementptr double, ptr %"', 1),
            "bounds",
        ),
    ],
    ids=["no_first_barrier", "no_second_barrier", "divergent_barrier", "blocks_collide", "stray_address"],
)
def test_the_simulator_catches(driver, arrays, edit, message):
    driver.edit = edit
    schedule = STAGED.gpu_map("p", "q", "c", blocks="r", size=5)
    lowered = forward.lower(*arrays, schedule=schedule, target=TARGET)
    with pytest.raises(KernelFault, match=message):
        simulate(driver, lowered, *arrays)
