"""From a model's file to a faster model and its library."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from roicomp.backend.targets import find_target
from roicomp.errors import ArgumentError
from roicomp.onnx.library import build_library
from roicomp.onnx.report import Report
from roicomp.onnx.rewriting import DOMAIN, Rewriter
from roicomp.onnx.samplers import is_sampler


def _tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    for graph in model.graphs():
        yield from (
            value.const_value for value in graph.initializers.values() if value.const_value is not None
        )
        for node in graph:
            yield from (x.value for x in node.attributes.values() if x.type == ir.AttributeType.TENSOR)


def _load(path: Path) -> ir.Model:
    """This makes its own checks, since ONNX's checker refuses many models that onnxruntime runs."""
    try:
        model = ir.load(path, "protobuf")
        if not (model.opset_imports and model.graph.outputs):
            raise ValueError("it has no opset, or no outputs")
        used = [*model.graph.outputs, *(x for node in model.graph.all_nodes() for x in node.inputs if x)]
        for value in used:
            if not (value.producer() or value.is_graph_input() or value.is_initializer()):
                raise ValueError(f"nothing computes {value.name!r}")
        for tensor in _tensors(model):
            tensor.numpy()
        model.graph.sort()
        ir.to_proto(model)  # a damaged name reads as bytes, which cannot be saved
        if any(is_sampler(node) for function in model.functions.values() for node in function.all_nodes()):
            InlinePass()(model)
    except Exception as error:  # protobuf, onnx and NumPy each have their own
        raise ArgumentError(f"cannot read {path} as an ONNX model: {error}") from error
    if any(domain.startswith(f"{DOMAIN}.") for domain in model.opset_imports):
        raise ArgumentError(
            f"{path} already has roicomp's operators; start from the model that it was made from"
        )
    return model


def _name_domain(model: ir.Model, rewriter: Rewriter) -> str:
    """The domain has a hash of the operators, so onnxruntime refuses a library made for another model."""
    domain = f"{DOMAIN}.{hashlib.sha256(repr(rewriter.operators).encode()).hexdigest()[:12]}"
    for node in model.graph.all_nodes():
        if node.domain == DOMAIN:
            node.domain, model.opset_imports[domain] = domain, 1
    return domain


def optimize(model: str | os.PathLike[str], output: str | os.PathLike[str], *, target: str = "cpu") -> Report:
    """Write a copy of an ONNX model whose ROI and sampling ops run as roicomp's kernels, for onnxruntime.

    Args:
        model: the model's file, which is never changed.
        output: the new model's file. The library goes beside it, with the suffix .so. If `model` has
            external data, that goes to `output` + ".data".
        target: the CPU that the library is for. "cpu" is this machine's.
    """
    source, output, cpu = Path(model), Path(output), find_target(target)
    if cpu.is_gpu:
        raise ArgumentError(f"target must be a CPU, such as cpu or cpu:avx2; got {target!r}")
    if output.is_dir() or output.suffix == ".so":
        raise ArgumentError(f"output must name the new model's file, such as fast.onnx; got {output}")
    loaded = _load(source)
    external = {Path(tensor.path) for tensor in _tensors(loaded) if isinstance(tensor, ir.ExternalTensor)}
    library, data = output.with_suffix(".so"), output.with_name(f"{output.name}.data")
    paths = [data, library, output] if external else [library, output]
    for path in paths:
        if path.is_dir() or (path.exists() and any(map(path.samefile, {source, *external}))):
            raise ArgumentError(
                f"writing {path} would overwrite a folder, or the model; choose another output"
            )

    rewriter = Rewriter(loaded, target)
    rewriter.rewrite()
    code = build_library(_name_domain(loaded, rewriter), rewriter.kernels, cpu)
    output.parent.mkdir(parents=True, exist_ok=True)
    # Files are moved into place whole: a running server may have the old library mapped.
    with tempfile.TemporaryDirectory(dir=output.parent) as folder:
        Path(folder, library.name).write_bytes(code)
        ir.save(loaded, Path(folder, output.name), "protobuf", external_data=data.name if external else None)
        for path in paths:
            if Path(folder, path.name).exists():
                Path(folder, path.name).replace(path)
    return Report(output, library, cpu.exported.name, tuple(rewriter.replaced), tuple(rewriter.left))
