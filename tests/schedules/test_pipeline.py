"""The default as a step, xDSL's own passes, and the registry."""

from dataclasses import dataclass, field

import numpy as np
import pytest
from xdsl.passes import ModulePass

import roicomp as rc
from roicomp.extend import register_pass
from roicomp.ir.program import stage_of
from roicomp.schedules import registry

S = rc.Schedule()
X = np.random.default_rng(0).random((1, 20, 9, 11), "float32")
BOXES = np.tile(np.float32([[0, 1, 2, 7, 6], [0, 0.5, 0, 9, 8]]), (20, 1))


@rc.jit
def pool(x, boxes):
    return rc.relu(rc.roi_align(x, boxes, 3, 0.5, 1) - 0.5)


@dataclass(frozen=True)
class Watch(ModulePass):
    name = "watch"
    stage: str = "loops"
    seen: list = field(default_factory=list)

    def apply(self, ctx, op):
        self.seen.append(stage_of(op))


def names(schedule, target="cpu"):
    return [each.name for each in pool.lower(X, BOXES, schedule=schedule, target=target).schedule]


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90"])
def test_passes_around_the_default_run_on_their_own_stages(target):
    watchers = Watch("roi"), Watch("roi"), Watch("taps"), Watch()
    found = names(S.then(watchers[0]).default().then(*watchers[1:]), target)
    assert [each.seen for each in watchers] == [["roi"], ["roi"], ["taps"], ["loops"]]
    assert [name for name in found if name != "watch"] == names(None, target) and found[-1] == "watch"


@pytest.mark.slow
def test_the_default_takes_up_where_a_schedule_stops():
    lowered = pool.lower(X, BOXES, schedule=S.fuse().tile("c", 8).default())
    assert [each.size for each in lowered.schedule if each.name == "roi-tile" and each.axis == "c"] == [8]
    assert "8 lanes" in lowered.loop_nest() and "threads share n*c_o" in lowered.loop_nest()
    np.testing.assert_allclose(lowered.compile()(X, BOXES), rc.interpret(pool)(X, BOXES), atol=1e-6)


def test_the_default_leaves_a_vectorised_nest_alone():
    schedule = pool.lower(X, BOXES, schedule=S.fuse().vectorize("c").default().default()).schedule
    assert [each.on for each in schedule.passes[2:]] == ["plan", "plan"]


def test_stock_passes_run_where_they_stand():
    schedule = S.parse("cse,roi-fuse,canonicalize,roi-to-loops,licm")
    lowered = pool.lower(X, BOXES, schedule=schedule)
    stages = {step.name: step.stage for step in lowered.steps}
    assert (stages["cse"], stages["canonicalize"], stages["licm"]) == ("roi", "taps", "loops")
    np.testing.assert_allclose(lowered.compile()(X, BOXES), rc.interpret(pool)(X, BOXES), atol=1e-6)
    assert S.parse(str(schedule.default())) == schedule.default()


def test_pipelines_name_registered_passes(monkeypatch):
    monkeypatch.setattr(registry, "_users", {})
    with pytest.raises(rc.ScheduleError, match="watch"):
        S.parse("watch")
    register_pass(Watch)
    assert type(S.parse("roi-fuse,watch").passes[1]) is Watch
    with pytest.raises(rc.ScheduleError, match="another name"):
        register_pass(type("Namesake", (Watch,), {"name": "roi-tile"}))


def test_stored_schedules_cannot_name_a_program_to_run():
    with pytest.raises(rc.ScheduleError, match="mlir-opt"):
        S.parse('mlir-opt{executable="true"}', only_ours=True)


def test_options_may_be_numpy_scalars():
    assert rc.Schedule().tile("c", np.int64(4)) == rc.Schedule().tile("c", size=np.int8(4))
    assert str(rc.Schedule().tile("c", np.int64(4))) == 'roi-tile{axis="c" size=4}'


def test_passes_with_no_method_print_as_code_too():
    schedule = rc.Schedule.parse("cse,roi-to-loops{direct=true}").tile("c", 4)
    assert eval(repr(schedule), {"rc": rc}) == schedule
