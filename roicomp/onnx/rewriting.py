"""Replacing what the matchers find by operators of our own."""

from collections.abc import Callable
from itertools import count
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from roicomp.compiler.driver import Lowered
from roicomp.errors import Error
from roicomp.onnx.attention import ends_attention, match_attention
from roicomp.onnx.nodes import Match, Mismatch, Nodes, Operator, require
from roicomp.onnx.pyramid import ends_pyramid, match_pyramid
from roicomp.onnx.report import Left, Replaced
from roicomp.onnx.samplers import NEWEST_DEFINITION, is_sampler, match_sampler

DOMAIN = "roicomp"

_MATCHERS: list[tuple[str, Callable[[ir.Node], bool], Callable[[ir.Node, int], Match]]] = [
    ("pyramid", ends_pyramid, match_pyramid),
    ("deformable attention", ends_attention, match_attention),
    ("", is_sampler, match_sampler),
]
"""Whole subgraphs come first. The sampling nodes of one that does not match are then replaced singly."""


class Rewriter:
    """Changes a model in place. `kernels` has one for each of the operators that it then needs, by name."""

    def __init__(self, model: ir.Model, target: str):
        self.model, self.target = model, target
        self.opset = model.opset_imports.get("") or model.opset_imports.get("ai.onnx", 1)
        self.kernels: dict[str, Lowered[Any]] = {}
        self.operators: dict[Operator, str] = {}
        self.replaced: list[Replaced] = []
        self.left: list[Left] = []
        self._fallbacks: set[ir.Node] = set()

    def rewrite(self) -> None:
        model = self.model
        declared = {x: x.shape for node in model.graph.all_nodes() for x in node.outputs}
        taken = {x.name for graph in model.graphs() for x in (*graph.inputs, *graph.initializers.values())}
        taken |= {x.name for x in declared} | {node.name for node in model.graph.all_nodes()}
        self._names = (name for k in count() if (name := f"{DOMAIN}_{k}") not in taken)
        ShapeInferencePass(strict_mode=False)(model)
        for subject, starts, match in _MATCHERS:
            reported = len(self.replaced), len(self.left)
            for node in reversed([*model.graph.all_nodes()]):  # a pyramid is matched from its last node
                try:
                    if node.graph is not None and node not in self._fallbacks and starts(node):
                        self._replace(match(node, self.opset), reported[0])
                except (Mismatch, Error) as reason:
                    self.left.insert(reported[1], Left(subject or node.op_type, _label(node), str(reason)))
        for value, shape in declared.items():
            value.shape = shape

    def _name_of(self, operator: Operator) -> str:
        if operator not in self.operators:
            name = f"{operator.name}_{len(self.kernels)}"
            self.kernels[name] = operator.lower(self.target)
            self.operators[operator] = name
        return self.operators[operator]

    def _replace(self, match: Match, place: int) -> None:
        for node in match.samplers:
            require(node.domain or self._is_known(node.op_type), f"opset {self.opset} is too new or too old")
        op_type, old, nodes = self._name_of(match.operator), match.result, Nodes(self._names)
        last, names = old.producer(), tuple(map(_label, match.samplers))
        assert last is not None and last.graph is not None
        graph = last.graph
        nodes.put(ir.node(op_type, match.make_inputs(nodes), domain=DOMAIN, name=last.name))
        otherwise = _branch([], [])
        if match.make_guard:
            fast, nodes = _branch(nodes, nodes[-1].outputs), Nodes(self._names)
            fast.outputs[0].type = old.type
            nodes.add("If", match.make_guard(nodes), then_branch=fast, else_branch=otherwise)
        new = nodes[-1].outputs[0]
        new.type = old.type
        if old.shape is not None:  # onnxruntime cannot infer it, and needs it to optimise what follows
            new.shape = old.shape if old.is_graph_output() else _fixed_sizes(old.shape)
        new.name, old.name, last.name = old.name, new.name, next(self._names)
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        graph.insert_after(last, nodes)

        unused = _needed_only_for(last)
        graph.remove(unused)
        if match.make_guard:
            otherwise.extend(unused)
            otherwise.outputs.append(old)
            self._fallbacks.update(unused)
        else:
            _detach(unused)
        self.replaced.insert(place, Replaced(match.operator.name, names, len(unused), bool(match.make_guard)))

    def _is_known(self, op_type: str) -> bool:
        """Whether the model's opset has a definition of the op that the matchers were written for."""
        try:
            changed = onnx.defs.get_schema(op_type, self.opset).since_version
        except onnx.defs.SchemaError:
            return False
        return changed <= NEWEST_DEFINITION and self.opset <= onnx.defs.onnx_opset_version()


def _label(node: ir.Node) -> str:
    """A node need not have a name, but its result does."""
    return node.name or next((value.name for value in node.outputs if value.name), "")


def _branch(nodes: list[ir.Node], outputs: Any) -> ir.Graph:
    return ir.Graph([], outputs, nodes=nodes, name="branch")


def _fixed_sizes(shape: ir.Shape) -> ir.Shape:
    return ir.Shape([size if isinstance(size, int) else None for size in shape])


def _needed_only_for(last: ir.Node) -> list[ir.Node]:
    """`last` and the nodes whose results only it needs, in their graph's order."""
    found = {last: None}
    for node in reversed(last.graph or ()):
        users = [user for value in node.outputs for user in value.consumers()]
        has_branches = any(each.type == ir.AttributeType.GRAPH for each in node.attributes.values())
        is_needed = has_branches or any(value.is_graph_output() for value in node.outputs)
        if users and not is_needed and all(user in found for user in users):
            found[node] = None
    return list(reversed(found))


def _detach(nodes: list[ir.Node]) -> None:
    for node in nodes:
        for position, value in enumerate(node.inputs):
            node.replace_input_with(position, None)
            if value is None or value.uses() or value.is_graph_input() or value.is_graph_output():
                continue
            if value.is_initializer():
                del value.graph.initializers[value.name]  # type: ignore[union-attr, arg-type]
