"""From a traced `Graph` to a module of `roi` IR. Only a cache miss comes here."""

import re
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from xdsl.dialects import func
from xdsl.dialects.builtin import UNKNOWN_LOC, IndexType, ModuleOp, UnrealizedConversionCastOp, f64
from xdsl.ir import Attribute, Block, BlockArgument, Region, SSAValue
from xdsl.transforms.common_subexpression_elimination import cse
from xdsl.transforms.dead_code_elimination import dce
from xdsl.utils.exceptions import VerifyException

from roicomp.errors import ArgumentError
from roicomp.graph.graph import Graph, Node, SizeKey, TensorKey
from roicomp.lowering.roi.builder import Builder, Result, Size, dense_layout
from roicomp_dialects.elements import ELEMENT_TYPES
from roicomp_dialects.roi import ROI, tensor_ops
from roicomp_dialects.roi.types import tensor_type
from roicomp_dialects.syntax import element_of, location, shape_of

_OP_CLASSES: dict[Any, Any] = {op.name: op for op in ROI.operations}


def _argument_type(key: TensorKey | None) -> Attribute:
    if key is None:
        return f64
    shape, element, layout = key
    return tensor_type(
        ELEMENT_TYPES[element], tuple(n if isinstance(n, int) else None for n in shape), layout
    )


class _Translator(Builder):
    def __init__(self, graph: Graph):
        super().__init__(Block(arg_types=[_argument_type(key) for _, key in graph.arguments]))
        self.values: list[SSAValue] = []
        self.sizes: dict[SizeKey, Size] = {}
        for position, (argument, (name, key)) in enumerate(zip(self.block.args, graph.arguments)):
            hint = "_".join(re.findall(r"[A-Za-z0-9]+", re.sub(r"\[(\d+)\]", r"\1", name)))
            argument.name_hint = hint if hint[:1].isalpha() else None
            if key is not None:
                for axis, size in enumerate(shape_of(argument)):
                    if size is None:
                        dim = tensor_ops.DimOp.make([IndexType()], input=argument, axis=axis)
                        self.sizes[position, axis] = self.append(dim)
                self.shapes[argument] = self.result(key)[0]
        for row, (operation, a, b) in enumerate(graph.sizes):
            self.sizes[(row,)] = self.combine(operation, self.size(a), self.size(b))

    def size(self, key: SizeKey) -> Size:
        return key if isinstance(key, int) else self.sizes[key]

    def value(self, id: int) -> SSAValue:
        return self.block.args[~id] if id < 0 else self.values[id]

    def result(self, key: TensorKey) -> Result:
        shape, element, layout = key
        return tuple(map(self.size, shape)), ELEMENT_TYPES[element], layout

    def translate(self, node: Node) -> Sequence[SSAValue]:
        parts: dict[str, Any] = {name: [self.value(id) for id in ids] for name, ids in node.operands}
        if node.op == "version":
            return []
        if node.op == "watch":
            (x,) = parts["input"]
            copy = self.append(UnrealizedConversionCastOp.get([x], [x.type]))
            self.shapes[copy] = self.shapes[x]
            return [copy]
        if node.op == "save":
            return [self.save(parts["input"][0], self.result(node.results[0]))]
        if node.op == "restore":
            self.saved.update(zip(parts["input"], parts["saved"]))
            return []
        if node.op == "pull":
            from roicomp.lowering.roi.autodiff import differentiate

            return differentiate(self, **parts)
        parts |= node.options
        parts |= {name: self.index(self.size(size)) for name, size in node.sizes}
        if node.op == "roi.full" and isinstance(parts["value"], float):
            parts["value"] = self.constant(parts["value"])
        return self.emit_many(
            _OP_CLASSES.get(node.op, node.op), list(map(self.result, node.results)), **parts
        )

    def save(self, y: SSAValue, result: Result) -> SSAValue:
        """Give the op that computes `y` its second result."""
        op: Any = y.owner
        if len(op.results) > 1:
            return op.results[1]
        flag = op.definition.residual_flag
        asked = {flag: True} if flag else {}
        same, saved = self.emit_changed(op, [self.like(y), result], **asked)
        self.block.insert_op_before(self.block.detach_op(same.owner), op)  # type: ignore[arg-type]
        y.replace_all_uses_with(same)
        self.values = [same if value is y else value for value in self.values]
        return saved


def _clean_up(module: ModuleOp, block: Block) -> None:
    """Drop the copies that marked what to differentiate, then repeated ops, then unused ones."""
    for op in list(block.ops):
        if isinstance(op, UnrealizedConversionCastOp):
            op.results[0].replace_all_uses_with(op.operands[0])
    cse(module)
    dce(module)


def _copy_shared_results(block: Block, end: func.ReturnOp) -> None:
    """Every result is an array of its own, even where the function returns an argument or one value twice."""
    for position, value in enumerate(end.operands):
        if isinstance(value, BlockArgument) or value in end.operands[:position]:
            result = tensor_type(element_of(value), shape_of(value), dense_layout(value))
            copy = tensor_ops.CastOp.make([result], input=value)
            block.insert_op_before(copy, end)
            end.operands[position] = copy.result


def build_module(graph: Graph, lines: Sequence[tuple[str, int]] = ()) -> ModuleOp:
    """A verified module with one function, @main. `lines` has the file and line that traced each node."""
    translator = _Translator(graph)
    for node, line in zip_longest(graph.nodes, lines):
        translator.location = location(*line) if line else UNKNOWN_LOC
        translator.values += translator.translate(node)
    block = translator.block
    end = func.ReturnOp(*map(translator.value, graph.outputs))
    block.add_op(end)
    main = func.FuncOp("main", (block.arg_types, ()), Region(block))
    module = ModuleOp([main])
    _clean_up(module, block)
    _copy_shared_results(block, end)
    main.update_function_type()
    for op in block.ops:
        try:
            op.verify()
        except VerifyException as error:
            # Tracing leaves only the dialect's rarer limits, and external ops' own rules, to be found here.
            raise ArgumentError(f"{op.name}: {str(error).strip()}") from error
    return module
