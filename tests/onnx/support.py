"""Making small models, and running them in onnxruntime before and after `optimize`."""

import warnings

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from roicomp.onnx import optimize

ALIGN = """
<ir_version: 8, opset_import: ["" : 16]>
align (float[N, 16, H, W] x, float[K, 4] rois, int64[I] batch) => (float[K, 16, 2, 3] y) {
    y = RoiAlign <output_height = 2, output_width = 3, sampling_ratio = 2, spatial_scale = 0.5>
        (x, rois, batch)
}
"""


def saved(model, path):
    onnx.save(onnx.parser.parse_model(model) if isinstance(model, str) else model, path)
    return path


def runner(model, library=None, threads=1, profile=None):
    """A function of the model's inputs, in order."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    if library:
        options.register_custom_ops_library(str(library))
    if profile:
        options.enable_profiling, options.profile_file_prefix = True, str(profile)
    session = ort.InferenceSession(model, options)

    def run(*arrays):
        return session.run(None, {each.name: x for each, x in zip(session.get_inputs(), arrays, strict=True)})

    run.session = session
    return run


def optimized(path):
    return optimize(path, path.with_name("fast.onnx"))


def assert_same_answers(path, report, *input_sets):
    before, after = runner(path), runner(report.model, report.library)
    for arrays in input_sets:
        for found, expected in zip(after(*arrays), before(*arrays), strict=True):
            np.testing.assert_allclose(found, expected, atol=2e-5, rtol=1e-5, strict=True)


def op_types(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def align_inputs(images=2, height=9, width=11, count=6, channels=16):
    rng = np.random.default_rng(count)
    corners = rng.uniform(-4, 1.5 * min(height, width), (count, 2))
    rois = np.c_[corners, corners + rng.uniform(0, 15, (count, 2))]
    x = rng.normal(size=(images, channels, height, width))
    return x.astype(np.float32), rois.astype(np.float32), rng.integers(0, images, count)


def export(function, arrays, dynamic, dynamo, path, opset=None):
    """From PyTorch. `dynamic` names each array's dynamic axes; dynamo's exporter ignores the names."""
    torch = pytest.importorskip("torch")
    pytest.importorskip("onnxscript")

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.function = function

        def forward(self, tensors):
            return self.function(*tensors)

    names = [f"input{k}" for k in range(len(arrays))]
    if dynamo:
        options = {"dynamic_shapes": [[dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in dynamic]]}
    else:
        options = {"dynamic_axes": dict(zip(names, dynamic))}
    options["opset_version"] = opset
    with warnings.catch_warnings(action="ignore"):
        tensors = list(map(torch.tensor, arrays))
        torch.onnx.export(
            Model().eval(), (tensors,), path, input_names=names, dynamo=dynamo, verbose=False, **options
        )
    return path


def mutants(model):
    """Copies in which one number, word, op or wire of one node has changed."""

    def changed(position, change):
        copy = onnx.ModelProto()
        copy.CopyFrom(model)
        del copy.graph.value_info[:]
        for output in copy.graph.output:
            output.type.tensor_type.ClearField("shape")
        change(copy, copy.graph.node[position])
        return copy

    constants = {x.name: x for x in model.graph.initializer}
    constants |= {n.output[0]: n.attribute[0].t for n in model.graph.node if n.op_type == "Constant"}
    for position, node in enumerate(model.graph.node):
        for k, each in enumerate(node.attribute):
            for value in _others(onnx.helper.get_attribute_value(each)):
                new = onnx.helper.make_attribute(each.name, value)
                yield changed(position, lambda _, n, k=k, new=new: n.attribute[k].CopyFrom(new))
        for k, name in enumerate(node.input):
            array = onnx.numpy_helper.to_array(constants[name]) if name in constants else None
            for value in [] if array is None else _others(array.tolist()):
                tensor = onnx.numpy_helper.from_array(np.array(value, array.dtype), "mutant")

                def rewire(copy, n, k=k, tensor=tensor):
                    copy.graph.initializer.append(tensor)
                    n.input[k] = "mutant"

                yield changed(position, rewire)
        if len(node.input) > 1:
            yield changed(position, lambda _, n: n.input.reverse())
        if other := {"Mul": "Add", "Sub": "Add", "ReduceSum": "ReduceMean", "Equal": "Greater"}.get(
            node.op_type
        ):
            yield changed(position, lambda _, n, other=other: setattr(n, "op_type", other))


def _others(value):
    if isinstance(value, int | float):
        return [value + 1, value - 1]
    if isinstance(value, bytes):
        words = {
            b"linear": b"nearest",
            b"zeros": b"border",
            b"output_half_pixel": b"half_pixel",
            b"avg": b"max",
        }
        return [words[value]] if value in words else []
    if not isinstance(value, list):
        return []
    swaps = [[*value[:k], value[k + 1], value[k], *value[k + 2 :]] for k in range(len(value) - 1)]
    return [each for each in swaps if each != value] or [[each] for each in _others(*value[:1] or [None])]


def check_mutants(path, arrays, operator):
    """Each mutant that still runs must keep its answer. Counts those not replaced whole, and the others."""
    counts = [0, 0]
    for mutant in mutants(onnx.load(path)):
        changed = saved(mutant, path.with_name("mutant.onnx"))
        try:
            runner(changed)(*arrays)
        except Exception:  # onnxruntime's errors have no common base
            continue
        report = optimized(changed)
        assert_same_answers(changed, report, arrays)
        counts[[each.operator for each in report.replaced] == [operator]] += 1
    return counts
