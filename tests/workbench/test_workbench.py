"""verify, benchmark and tune."""

import re
import subprocess
import sys
import time
from dataclasses import dataclass

import numpy as np
import pytest
from xdsl.dialects import arith, memref
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

import roicomp as rc
from roicomp.workbench import child, profiling, tuning
from roicomp.workbench.child import Crash, in_child
from roicomp.workbench.stopwatch import Time
from roicomp.workbench.workload import Workload

X = np.random.default_rng(0).random((3, 37), "float32")
PLAIN = rc.Schedule()


def shift(x):
    return x - x * x


@dataclass(frozen=True)
class Damage(ModulePass):
    name = "damage"

    how: str

    def apply(self, ctx, module):
        for op in list(module.walk()):
            if self.how == "sign" and isinstance(op, arith.SubfOp):
                Rewriter.replace_op(op, arith.AddfOp(*op.operands))
            elif self.how == "no store" and isinstance(op, memref.StoreOp):
                Rewriter.erase_op(op)
            elif self.how == "wild store" and isinstance(op, memref.StoreOp):
                far = arith.ConstantOp.from_int_and_width(2**55, op.indices[-1].type)
                op.parent.insert_op_before(far, op)
                op.operands[len(op.operands) - 1] = far.result
        if self.how == "raise":
            raise LookupError("a bug in the pass")


def test_verify_accepts_right_kernels():
    x = np.random.default_rng(0).random((1, 5, 9, 9), "float32")
    boxes = np.array([[0, 1, 2, 7, 6], [0, np.nan, 0, 3, 3]], "float32")
    gain = x[:, :, :1, :1] + 1
    agreement = rc.verify(lambda x, boxes: {"y": rc.roi_align(x, boxes, 2) * gain}, x, boxes=boxes)
    assert agreement.error <= agreement.tolerance == 1e-4


@pytest.mark.parametrize(
    ("how", "reason"),
    [
        ("sign", r"The first, at \[0, 0\]"),
        ("no store", "111 of the 111"),
        ("wild store", "killed the process"),
    ],
)
def test_verify_names_the_first_wrong_pass(how, reason):
    rc.jit(shift)(X)  # leaves the right answer in freed memory
    schedule = PLAIN.tile("d1", 8).then(Damage(how), Damage("nothing"))
    with pytest.raises(rc.MismatchError, match=f"after pass 2 of 3, damage.*{reason}") as caught:
        rc.verify(rc.jit(shift, schedule=schedule), X)
    assert caught.value.culprit == Damage(how)


def test_verify_takes_edited_text():
    text = rc.jit(shift).lower(X, schedule=PLAIN).as_text("loops")
    assert rc.verify(shift, X, ir=text).error < 1e-6
    with pytest.raises(rc.MismatchError, match="before any pass") as caught:
        rc.verify(shift, X, ir=text.replace("arith.subf", "arith.addf"))
    assert caught.value.culprit is None
    assert rc.verify(shift, X, ir=text.replace("arith.subf", "arith.addf"), tolerance=100).error > 1


@pytest.mark.parametrize("f", [lambda x: (x > 3).sum(0), lambda x: x.astype("int32") > 3])
def test_verify_allows_counts_and_masks_no_error(f):
    x = np.float32([[3, 5], [4, 6]])
    with pytest.raises(rc.MismatchError, match="1 of the"):
        rc.verify(f, x, ir=rc.jit(f).lower(x).as_text("roi").replace('"gt"', '"ge"'))


def test_verify_suspects_rounding_when_no_pass_is_to_blame():
    with pytest.raises(rc.MismatchError, match=r"before any pass.*Rounding alone"):
        rc.verify(lambda x: x.sum(), np.array([1e8, 1, -1e8], "float32"), schedule=PLAIN)


def test_tensors_that_numpy_cannot_import():
    torch = pytest.importorskip("torch")
    weight = torch.nn.Parameter(torch.tensor(X).bfloat16())
    assert rc.verify(lambda x: x * weight, weight.flip(0), schedule=PLAIN).tolerance == 3e-2
    with pytest.raises(rc.ArgumentTypeError, match="x must be in host memory"):
        rc.benchmark(shift, weight.to("meta"))


def test_verify_passes_on_other_errors():
    with pytest.raises(rc.ScheduleError, match="no nest matches"):
        rc.verify(shift, X, schedule=PLAIN.tile("z", 2))
    with pytest.raises(LookupError, match="a bug in the pass"):
        rc.verify(shift, X, schedule=PLAIN.then(Damage("raise")))


def test_verify_from_a_script_with_no_main_guard():
    script = """
import numpy as np, roicomp as rc
from xdsl.passes import ModulePass
class Mine(ModulePass):
    name = "mine"
    def apply(self, ctx, op): print("applied")
print("once")
print(rc.verify(lambda x: x * 2, np.ones(3), schedule=rc.Schedule().then(Mine())))
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert output.startswith("once\napplied\nagrees with the interpreter")


def test_a_child_that_hangs_is_stopped():
    with pytest.raises(Crash, match="did not finish"):
        in_child(lambda: 60, time.sleep, 0.05)


def test_benchmark_gives_a_table():
    timings = rc.benchmark(shift, X, schedules={"<b>plain": PLAIN, "default": None}, seconds=0.01)
    assert list(timings) == ["<b>plain", "default"] and min(timings.values()) > 0
    assert (
        repr(timings).splitlines()[2].split()[::3] == ["<b>plain", "1.00x"] and timings.spread["default"] >= 0
    )
    assert "&lt;b&gt;plain" in timings._repr_html_()
    assert list(rc.benchmark(shift, X, seconds=0.01)) == ["plain", "default"]


def test_neighbours_keep_a_tile_and_its_lanes_together():
    found = tuning.neighbours(PLAIN.tile("c", 16).vectorize("c_i", 16))
    assert found[0] == PLAIN.tile("c", 32).vectorize("c_i", 32)
    assert PLAIN.tile("c", 16) in found


@pytest.fixture
def clock(monkeypatch):
    """Scripted times (incumbent, candidate) for trials and the final, so no test depends on the machine."""
    if not child.CAN_FORK:
        pytest.skip("only a forked child has the script")

    def script(trial, final):
        times = {tuning.FINAL_SECONDS: final}
        monkeypatch.setattr(
            tuning, "time_calls", lambda _, seconds: [Time([t]) for t in times.get(seconds, trial)]
        )

    return script


def test_tune_skips_wrong_and_illegal_candidates(clock, monkeypatch, capsys):
    good = PLAIN.tile("d1", 4)
    candidates = [good, PLAIN.tile("z", 2), PLAIN.then(Damage("sign"))]
    monkeypatch.setattr(tuning, "neighbours", lambda _: candidates)
    clock(trial=(2, 1), final=(2, 1))
    with pytest.warns(UserWarning, match="skipped a wrong kernel"):
        best = rc.tune(shift, X, seconds=200)
    assert best == good == eval(repr(best))
    assert "2.00x the default" in capsys.readouterr().err
    outcomes = {trial.schedule: trial.outcome.partition(":")[0] for trial in best.trials}
    assert [outcomes[each] for each in candidates] == ["confirmed", "refused", "wrong"]
    assert '+ roi-tile{axis="d1" size=4}' in repr(best.trials)


@pytest.mark.parametrize(("gain", "wins"), [(1.0, False), (1.3, True)])
def test_a_comparison_sees_through_a_busy_machine(gain, wins, rng, monkeypatch):
    """Over half of all turns are interrupted, for up to ten times their length."""

    def noisy(calls, seconds):
        delays = rng.uniform(1, 10, (2, 30)) * (rng.random((2, 30)) < 0.55)
        return list(map(Time, (np.array([[gain], [1]]) * rng.uniform(1, 1.02, (2, 30)) + delays).tolist()))

    monkeypatch.setattr(tuning, "time_calls", noisy)
    workload = Workload.trace(shift, (X,), {})
    binary = workload.lower(PLAIN).binary()
    assert sum(tuning.compare(workload, binary, binary, 1)[1] == wins for _ in range(20)) >= 19


@pytest.mark.parametrize("threads", [1, 2])
def test_profile_runs_each_nest_once_and_alone(threads, monkeypatch):
    def f(x):
        return x / x.sum(axis=0)

    x, results = np.random.default_rng(0).random((600, 600), "float32"), []
    run = profiling._NestByNest.run
    monkeypatch.setattr(profiling._NestByNest, "run", lambda *args: results.append(run(*args)))
    monkeypatch.setattr("roicomp.runtime.threads._count", threads)
    times = rc.profile(f, x, seconds=1e-3)
    assert (
        list(times) == re.findall(r"^(\w+):", rc.jit(f).lower(x).loop_nest(), re.MULTILINE) == ["sum", "div"]
    )
    assert min(times.values()) > 0 and repr(times).splitlines()[-1].startswith("all")
    np.testing.assert_array_equal(results[-1][0], rc.jit(f)(x))


def test_tune_keeps_the_default_unless_the_gain_lasts(clock):
    default = rc.jit(shift).lower(X).schedule
    clock(trial=(2, 1), final=(1, 1))
    assert rc.tune(shift, X, seconds=1, progress=False) == default


@pytest.mark.slow
def test_tune_without_fork(monkeypatch):
    """As on Windows. The child is a new process, and its crash is one more wrong kernel."""
    monkeypatch.setattr(child, "CAN_FORK", False)
    monkeypatch.setattr(tuning, "LEAST_GAIN", 0)
    candidates = [PLAIN.then(Damage("wild store")), PLAIN]
    monkeypatch.setattr(tuning, "neighbours", lambda _: candidates)
    with pytest.warns(UserWarning, match="skipped a wrong kernel: it killed the process"):
        assert rc.tune(shift, X.T, seconds=60, progress=False) == PLAIN


def test_tune_stops_at_its_budget():
    assert rc.tune(shift, X, seconds=1e-6, progress=False) == rc.jit(shift).lower(X).schedule


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rc.verify(3, X), "expected a function"),
        (lambda: rc.verify(shift, rc.Spec((3,))), "a Spec holds no data"),
        (lambda: rc.verify(shift, X, schedule="roi-fuse"), "schedule must be"),
        (lambda: rc.verify(shift, X, tolerance=-1), "tolerance must be"),
        (lambda: rc.verify(lambda x: None, X), "returns no array"),
        (lambda: rc.benchmark(shift, X, schedules=PLAIN), "schedules must be"),
        (lambda: rc.benchmark(shift, X, schedules=[]), "schedules must be"),
        (
            lambda: rc.profile(rc.roi_align, np.ones((1, 1, 2, 2)), np.full((1, 5), 3.0), 1, schedule=PLAIN),
            "batch index",
        ),
        (lambda: rc.tune(shift, X, seconds=float("nan")), "seconds must be"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(rc.Error, match=message):
        call()
