"""The taps and simd dialects: what their verifiers refuse, and that every op prints and parses back."""

import pytest

import roicomp as rc
from roicomp.ir.text.parsing import Source, verify
from roicomp_dialects.simd import SIMD
from roicomp_dialects.taps import TAPS
from tests.support import WINNERS_GRADIENT

PROGRAM = """
func.func @main(%n: index, %f: f32, %d: f64, %yes: i1, %v: vector<4xf32>, %odd: vector<3xf32>,
                %mask: vector<8xi1>, %t: tensor<?xf32>, %x: tensor<?x1x?x?xf32>, %row: memref<?xf32>,
                %maps: memref<?x1x?x?xf32>) {
  %plan = taps.plan %n extent(%n) bins(%n) : !taps.plan do {
  ^bb0(%box: index, %bin: index, %sample: index):
    taps.sample %bin inside(%yes) counts(%n) live(%yes)
  }
  OP
  func.return
}
"""
PLAN = """%y = taps.plan %n extent(%n) bins(%n) : !taps.plan do {
  ^bb0(%r: index, %p: index, %u: index):
    taps.sample %p, %u weights(%f, %f) inside(%yes) counts(%n) live(%yes) }"""
MAP = """%y = taps.map %n {label = "y", axes = ["k"]} : tensor<?xf32> do {
  ^bb0(%k: index):
    taps.yield %f }"""
FILL = """%y = taps.fill %n {label = "y", role = "serial"} : tensor<?xf32> do {
  ^bb0(%out: memref<?xf32>):
    simd.clear %out }"""
ROW = "image(%n) channel(%n) plans(%plan, %plan) at(%n, %n, %n)"
GATHER = f'%y = taps.gather %x fill(%f) {ROW} {{combiner = "sum"}} : f32'
ACCUMULATE = f"""%y = taps.accumulate %n, %n, %n, %n sizes(%n) {{label = "y", axes = ["r"], disjoint = []}}
  : tensor<?x1x?x?xf32> do {{
  ^bb0(%r: index):
    taps.scatter %f {ROW} {{combiner = "sum"}}
    taps.yield }}"""
ALLOC = "%y = simd.alloc %n, %n {order = array<i64: 1, 0>} : memref<2x3xf32, strided<[1, 2], offset: ?>>"
LOAD = "%y = simd.load %row at(%n) {steps = array<i64: 1>} : vector<4xf32>"
STORE = "simd.store %v buffer(%row) at(%n) {steps = array<i64: 1>}"
REDUCE = '%y = simd.reduce %v {combiner = "addf"} : f32'
COMPARE = '%y = simd.compare %v, %v {predicate = "lt"} : vector<4xi1>'
SELECT = "%y = simd.select %yes, %v, %v : vector<4xf32>"
TRANSPOSE = "%a, %b, %c, %e = simd.transpose %v, %v, %v, %v : " + ", ".join(["vector<4xf32>"] * 4)
PARALLEL = """simd.nest {label = "y"} do {
    simd.parallel %n {axis = "r", threads = 32} do {
    ^bb0(%task: index):
      simd.barrier } }"""

MISTAKES = [
    (PLAN, "weights(%f, %f)", "weights(%f)", "a weight for each tap"),
    (PLAN, "counts(%n)", "counts(%n, %n, %n)", "1 or 2 counts"),
    (PLAN, "weights(%f, %f) inside(%yes) counts(%n)", "inside(%yes) counts(%n, %n)", "a count for each axis"),
    (PLAN, "%u: index)", "%u: index, %w: index)", "takes a box, a bin and a sample"),
    (PLAN, PLAN.split("\n")[-1], "taps.yield }", "must end in taps.sample"),
    (MAP, '["k"]', '["k", "l"]', "a name for each axis"),
    (MAP, "%k: index", "%k: f32", "an index per axis"),
    (MAP, "yield %f", "yield %d", "must yield each result's element"),
    (MAP, "tensor<?xf32>", "tensor<?x?xf32>", "a size per axis"),
    (GATHER, '"sum"', '"mean"', "the combiner must be one of"),
    (GATHER, "at(%n, %n, %n)", "at(%n, %n)", "a box, a row and a column"),
    (GATHER, "%plan, %plan", "%plan", "two plans of one axis, or one of two"),
    (GATHER, "gather %x", "gather", "expected maps"),
    (ACCUMULATE, "accumulate %n, ", "accumulate ", "four sizes for each result"),
    (ACCUMULATE, '"sum"', '"max"', "only a maximum takes maps"),
    (
        MAP,
        "taps.yield",
        f'taps.scatter %f {ROW} {{combiner = "sum"}}\ntaps.yield',
        "directly in a taps.accumulate",
    ),
    ("%y = taps.read %t at(%n) : f32", "at(%n)", "at(%n, %n)", "an index for each axis"),
    ("%y = taps.read %t at(%n) : f32", "f32", "f64", "the tensor's element"),
    ("%y = taps.dim %t {axis = 0} : index", "0", "1", "no such axis"),
    ("%y = taps.reshape %x sizes(%n) : tensor<?xf32>", "(%n)", "(%n, %n)", "a size for each axis"),
    (COMPARE, '"lt"', '"olt"', "the predicate must be one of"),
    (COMPARE, "%v, %v", "%v, %f", "2 operands of one type"),
    (COMPARE, "4xi1", "4xf32", "must hold i1"),
    (COMPARE, "4xi1", "8xi1", "the operands' lanes"),
    (SELECT, "%yes", "%f", "a condition and 2 values"),
    (SELECT, "%v, %v", "%v, %odd", "share a type"),
    (SELECT, "%yes", "%mask", "the wrong lanes"),
    ("%y = simd.cast %v : vector<4xf16>", "4x", "8x", "keeps the lanes"),
    ("%y = simd.muladd %f, %f, %f : f32", "%f :", "%d :", "3 operands of the result's type"),
    (REDUCE, "addf", "subf", "the combiner must be one of"),
    (REDUCE, "%v", "%odd", "a power of two"),
    (REDUCE, "f32", "f64", "the vector's element"),
    ("%y = simd.iota : vector<4xindex>", "index", "f32", "a vector of index"),
    (TRANSPOSE, "%v, %v, ", "", r"2\^n rows of 2\^n lanes"),
    (TRANSPOSE, "%v :", "%odd :", "rows must share a type"),
    (ALLOC, "%n, %n", "%n", "a size for each axis"),
    (ALLOC, "1, 0", "1, 1", "each axis once"),
    (ALLOC, "1, 0", "0, 1", "the strides must follow the order"),
    (
        "%y = simd.view %row offsets(%n) sizes(%n) {steps = array<i64: 2>} : memref<?xf32>",
        "sizes(%n)",
        "sizes(%n, %n)",
        "an offset, size and step for each axis",
    ),
    ("%y = simd.image %maps index(%n) : memref<1x?x?xf32>", "%maps", "%row", "4-axis batches"),
    ("%y = simd.image %maps index(%n) : memref<1x?x?xf32>", "1x?x", "", "3 axes"),
    ("%y = simd.line_offset %row at(%n) : index", "(%n)", "(%n, %n)", "an index for each axis"),
    (FILL, "%n {", "%n, %n {", "a size for each axis"),
    (FILL, "memref<?xf32>", "memref<?xf64>", "a buffer like each result"),
    (LOAD, "at(%n)", "at(%n, %n)", "an index and a step for each axis"),
    (LOAD, "f32", "f64", "the buffer's elements"),
    (STORE, "at(%n)", "at(%n) mask(%mask)", "the vector's lanes"),
    ("simd.copy %row to(%row)", "to(%row)", "to(%maps)", "share a shape"),
    ('simd.require %yes values(%n) {message = "{0}"}', "%n", "%n, %n, %n, %n", "at most 3 values"),
    (PARALLEL, "} }", "}\nsimd.clear %row }", "a nest's last op"),
    (PARALLEL, "%task: index", "%task: i32", "the task's index"),
    (PARALLEL, "32", "2048", "1 to 1024 threads"),
    (PARALLEL, ", threads = 32", "", "in a simd.parallel with `threads`"),
]


def check(op):
    verify(Source(PROGRAM.replace("OP", op)).parse(), "the program")


@pytest.mark.parametrize(("op", "old", "new", "reason"), MISTAKES, ids=[row[-1] for row in MISTAKES])
def test_verifiers_refuse(op, old, new, reason):
    check(op)
    with pytest.raises(rc.IRError, match=f"does not verify.*{reason}"):
        check(op.replace(old, new, 1))


@pytest.mark.slow
def test_every_op_prints_and_parses_back():
    @rc.jit
    def graph(x, boxes):
        pooled, pull = rc.vjp(lambda x: rc.roi_align(x, boxes, 2, 0.5, 2), x)
        return pull(pooled)[0], rc.spatial_softmax(x)

    arguments = rc.Spec((None, 5, None, None), "float16"), rc.Spec((None, 5))
    packed = rc.Schedule().fuse().tile("c", 4).group().interchange("n", "c_o", "r", "p", "q", "c_i")
    packed = packed.pack("maps", at="c_o").pack("bins", at="r").vectorize("c_i").vectorize("s", 4)
    scheduled = packed.prefetch().expand_copies(4, on="align").parallelize("n", "c_o")
    lowered = graph.lower(*arguments, schedule=scheduled)
    texts = [lowered.as_text(stage) for stage in ("roi", "taps", "loops")]
    texts.append(rc.jit(rc.roi_pool).lower(*arguments, 2, target="cuda:sm_90").as_text("loops"))
    texts.append(rc.jit(rc.roi_align).lower(*arguments, 2).as_text("loops"))
    texts.append(rc.parse(WINNERS_GRADIENT).as_text("taps"))
    points = rc.jit(rc.grad(lambda x, grid: rc.grid_sample(x, grid).sum(), 1))
    texts.append(points.lower(rc.Spec((1, 2, 3, 3)), rc.Spec((1, 4, 4, 2))).as_text("taps"))
    flipped = rc.jit(rc.grad(lambda x, grid: rc.grid_sample(x[:, :, ::-1], grid).max()))
    any_size = flipped.lower(rc.Spec((None, 2, None, None)), rc.Spec((None, None, None, 2)))
    texts += [any_size.as_text("taps"), any_size.as_text("loops")]
    frame = rc.Spec((None, None, 3), "uint8", "strided")
    warp = rc.jit(rc.warp).lower(frame, rc.Spec((None, 2, 3)), 16, filter="nearest")
    texts += [warp.as_text("taps"), warp.as_text("loops")]
    texts.append(rc.jit(rc.nms).lower(rc.Spec((9, 4)), rc.Spec((9,)), 0.5, max_output=3).as_text("taps"))
    # Every op of the verifiers' tests counts too.
    texts += [str(Source(PROGRAM.replace("OP", op)).parse()) for op in {op for op, *_ in MISTAKES}]

    seen = set()
    for text in texts:
        module = Source(text).parse()
        module.verify()
        assert str(module) == text
        seen |= {type(op) for op in module.walk()}
    assert {op.name for op in (*TAPS.operations, *SIMD.operations) if op not in seen} == set()
