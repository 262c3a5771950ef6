"""Every comparison and its target. A target is a speed-up, so "at most 3× its time" is 1/3."""

from collections.abc import Sequence
from typing import Any

from benchmarks import ablation, deformable, grids, images, in_onnxruntime, movement, peers, processes
from benchmarks.compare import Case, Rival, Section, Settings, compare
from benchmarks.ours import ONE_THREAD, one_by_one, own, then_numpy
from benchmarks.report import Row
from benchmarks.workloads import WORKLOADS

HEADS = "box mask c4"
SMALL = "tiny sparse token target"
HEATMAPS = "heatmap keypoints-3x3 keypoints-15x20"
NHWC = {"layout": "nhwc", "result_layout": "nhwc"}
UINT8_CROP = {"dtype": "uint8", "layout": "nhwc", "whole_pixels": True, "tail": "normalise"}
ANYTHING_ELSE = 2
ON_TENSORS = 0.9

TORCHVISION = [peers.torchvision]
SOFTMAXES = [peers.kornia, peers.softmax_matmul]
ALIGN = own("our roi_align", comparable=False, op="roi_align", mode="avg")
NUMPY = own("ours on NumPy", interface="numpy", after_torch_op=False)


def cases(
    names: str,
    rivals: Sequence[Rival],
    target: float | None,
    variant: str = "",
    beside: Sequence[Rival] = (),
    **changes: Any,
) -> list[Case]:
    """A case for each of the named workloads, with `changes` made to it."""
    words = [changes.get("op"), changes.get("mode"), variant, changes.get("backward") and "backward"]
    return [
        Case(" ".join(filter(None, [name, *words])), WORKLOADS[name].but(**changes), rivals, target, beside)
        for name in names.split()
    ]


def both_ways(*arguments: Any, **changes: Any) -> list[Case]:
    return cases(*arguments, **changes) + cases(*arguments, **changes, backward=True)


def compare_threads(case: Case, settings: Settings, row: Row) -> None:
    compare(case, settings, row)
    if row.ratio < row.target and row.rivals["one thread"] / row.target < row.beside["floor, reused"]:
        row.target, row.note = None, "at the memory floor"


def on_tensors(case: Case) -> Case:
    problem = case.problem.but(interface="torch")
    return Case(case.label, problem, case.rivals, case.target and case.target * ON_TENSORS, [NUMPY])


NCHW = cases(HEADS, [peers.torchvision, peers.onnxruntime], 30)
BACKWARD = cases(HEADS, TORCHVISION, None, backward=True)
PYRAMID = [
    case
    for variant, ratio in [("", 2), ("adaptive", -1)]
    for backward, target in [(False, 15), (True, 30)]
    for case in cases("pyramid", TORCHVISION, target, variant, ratio=ratio, backward=backward)
]
CROP = cases("crop", TORCHVISION, 10)
SOFT_ARGMAX = both_ways(HEATMAPS, SOFTMAXES, 5)
POSITION_SENSITIVE = [
    *both_ways("rfcn light-head", TORCHVISION, 4, op="ps_roi_align"),
    *both_ways("rfcn light-head", TORCHVISION, 4, op="ps_roi_pool"),
]
FEW = [case for name in SMALL.split() for case in cases(name, TORCHVISION, 6 if name == "sparse" else 4)]
VARIANTS = [{"op": "roi_align_rotated"}, {"op": "precise_roi_pool"}, {"mode": "max"}, {"mode": "corner_max"}]

SECTIONS = [
    Section("nchw", "roi_align, NCHW", NCHW, 40),
    Section(
        "channels-last",
        "roi_align, channels-last in and out, into a reused output, both aligned as by NumPy",
        cases(HEADS, [peers.openvino_kernel], 2.5, **NHWC, reuse_output=True),
        3.5,
    ),
    Section("backward", "roi_align backward", BACKWARD, 100),
    Section(
        "threads",
        "Two threads against one",
        [
            case
            for names, changes in [
                (f"{HEADS} pyramid crop heatmap", {}),
                (HEADS, {"variant": "channels-last", **NHWC}),
                (f"{HEADS} pyramid", {"backward": True}),
            ]
            for case in cases(names, [ONE_THREAD], 1.7, threads=2, **changes)
        ],
        measure=compare_threads,
    ),
    Section(
        "pool",
        "roi_pool, into a reused output",
        cases(HEADS, [peers.openvino], 2.5, beside=[peers.openvino_kernel], op="roi_pool", reuse_output=True),
    ),
    Section("pyramid", "multiscale_roi_align", PYRAMID),
    Section(
        "crop",
        "Crops of a photograph: float32, and uint8 HWC to normalised NCHW in one graph",
        CROP + cases("crop", [peers.opencv], 2, "uint8 normalise", **UINT8_CROP),
    ),
    Section("soft-argmax", "spatial_soft_argmax", SOFT_ARGMAX),
    Section("position-sensitive", "Position-sensitive ops", POSITION_SENSITIVE),
    Section("small", "roi_align with few boxes, bins or channels", FEW),
    Section(
        "modes",
        "Rotated, precise and max modes against our roi_align on the same boxes",
        [case for changes in VARIANTS for case in cases(HEADS, [ALIGN], 1 / 3, **changes)]
        + [case for changes in VARIANTS for case in cases("box", [ALIGN], 1 / 3, **changes, backward=True)],
    ),
    Section(
        "16-bit",
        "16-bit features against float32",
        [
            case
            for dtype in ("float16", "bfloat16")
            for names, layout, changes in [
                (HEADS, "", {}),
                ("box", " channels-last", NHWC),
                ("box", "", {"backward": True}),
            ]
            for case in cases(
                names, [own("float32", dtype="float32")], 1, dtype + layout, dtype=dtype, **changes
            )
        ],
    ),
    Section(
        "graphs",
        "Fused graphs against their ops one by one",
        [
            case
            for name, tail, target in [
                ("c4", "mean", 3),
                ("box", "relu-mean", 1),
                ("mask", "affine-relu", 1),
                ("mask", "max", 1),
                ("c4", "unit-vector", 1),
                ("crop", "normalise", 1),
            ]
            for case in cases(name, [one_by_one], target, tail, beside=[then_numpy], tail=tail)
        ],
    ),
    Section(
        "others",
        "The other ops and directions against the fastest peer",
        [
            *cases(f"{SMALL} crop", TORCHVISION, ANYTHING_ELSE, backward=True),
            *cases("mask", TORCHVISION, ANYTHING_ELSE, "channels-last", **NHWC, backward=True),
            *cases("box mask", TORCHVISION, ANYTHING_ELSE, op="roi_pool", backward=True),
            *cases("mask crop", [peers.onnxruntime], ANYTHING_ELSE, op="crop_and_resize"),
            *cases("mask crop", [], None, op="crop_and_resize", backward=True),
            *cases("mask", [peers.onnxruntime], ANYTHING_ELSE, mode="corner_max"),
            *cases("tiny", [peers.openvino], ANYTHING_ELSE, op="roi_align_rotated"),
            *both_ways("heatmap keypoints-3x3", SOFTMAXES, ANYTHING_ELSE, op="spatial_softmax"),
        ],
    ),
    Section(
        "overhead",
        "The cost of a call, on a 1×1 problem",
        [
            *cases("1x1", TORCHVISION, 1, "NumPy"),
            *cases("1x1", TORCHVISION, 1, "tensors", interface="torch"),
            *cases("1x1", TORCHVISION, None, "tensors", interface="torch", backward=True),
            *cases("1x1", TORCHVISION, None, "rc.jit", interface="graph"),
        ],
    ),
    Section("tensors-nchw", "roi_align on tensors", list(map(on_tensors, NCHW)), 40 * ON_TENSORS),
    Section(
        "tensors-backward", "roi_align through autograd", list(map(on_tensors, BACKWARD)), 100 * ON_TENSORS
    ),
    Section(
        "tensors-others",
        "The other workloads on tensors",
        [
            on_tensors(case)
            for case in PYRAMID[:2]
            + CROP
            + FEW
            + SOFT_ARGMAX
            + POSITION_SENSITIVE[::2]
            + both_ways("mask", TORCHVISION, ANYTHING_ELSE, op="roi_pool")
        ],
    ),
    Section(
        "tensors-after-op",
        "Tensors on two threads, straight after another torch op, against NumPy arrays at rest",
        both_ways(f"{HEADS} heatmap", [NUMPY], ON_TENSORS, interface="torch", after_torch_op=True, threads=2),
    ),
    *grids.SECTIONS,
    *images.SECTIONS,
    *deformable.SECTIONS,
    *movement.SECTIONS,
    *in_onnxruntime.SECTIONS,
    Section(
        "start-up",
        "From the start of a process to its first result",
        cases("mask", [], 3, "empty cache") + cases("mask", [], 10, "warm cache"),
        measure=processes.start_up,
    ),
    Section(
        "memory",
        "Scratch memory on two threads: the larger of two measures, against its bound",
        [
            *both_ways("box pyramid", [], 1, threads=2),
            *both_ways("cells aerial", [], 1, threads=2),
            *cases("cells", [], 1, op="roi_pool", threads=2),
            *cases("aerial", [], 1, mode="max", backward=True, threads=2),
            *cases("c4 target", [], 1, threads=2),
            *cases("crop sparse", [], 1, backward=True, threads=2),
            *cases("sparse", [], 1, "float16", dtype="float16", backward=True, threads=2),
            *cases("box", [], 1, "float16", dtype="float16", backward=True, threads=2),
            *cases("box", [], 1, op="roi_align_rotated", threads=2),
            *cases("mask", [], 1, op="roi_pool", backward=True, threads=2),
            *cases("c4", [], 1, "mean", tail="mean", threads=2),
        ],
        measure=processes.scratch_memory,
    ),
    Section(
        "passes",
        "The default schedule with each pass switched off: time, and how many times the default's",
        [
            *cases("box", [], None),
            *cases("box", [], None, "channels-last", **NHWC),
            *cases("mask", [], None, backward=True),
            *cases("crop", [], None),
            *cases("mask", [], None, "mean", tail="mean"),
        ],
        measure=ablation.switch_off,
        show=ablation.show,
    ),
]
