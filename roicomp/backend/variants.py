"""Several variants of a kernel behind one pair of entry points. `prepare` chooses, and `run` follows it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from xdsl.dialects import func

from roicomp.backend.accesses import VOID
from roicomp.backend.codegen import CodeGenerator
from roicomp.backend.entry_points import EntryPoint, Prepare, Run
from roicomp.backend.kernel_info import KernelInfo
from roicomp.backend.numbers import I64, POINTER
from roicomp.backend.targets import Target
from roicomp.runtime import abi


class VariantsGenerator(CodeGenerator):
    """The first size of the result of `chooser` is a key of `variants`. Any other means the first variant."""

    def __init__(self, variants: Mapping[int, func.FuncOp], chooser: func.FuncOp, target: Target):
        self.variants = {key: KernelInfo(function) for key, function in variants.items()}
        super().__init__(chooser, target)

    def add_entry_points(self, info: KernelInfo) -> None:
        signatures = [variant.signature for variant in self.variants.values()]
        self.signature = replace(
            signatures[0],
            messages=tuple(dict.fromkeys(message for each in signatures for message in each.messages)),
            nests=max(each.nests for each in signatures),
            parallel=any(each.parallel for each in signatures),
            has_variants=True,
        )
        for variant in self.variants.values():
            variant.signature = self.signature
        word = self.signature.offsets.variant

        entry = EntryPoint(self.module, abi.PREPARE, I64, info, self.target)
        choice = self.choose(entry, info)
        entry.builder.store(choice, entry.word(entry.argument, word))
        self.branch(entry, choice, Prepare)

        entry = EntryPoint(self.module, abi.RUN, VOID, info, self.target)
        self.branch(entry, entry.read(entry.read(entry.argument, abi.SIZES, POINTER), word), Run)

    def internal(self, kind: type[Prepare | Run], info: KernelInfo, name: str) -> Any:
        function = kind(self.module, info, self.target, name).builder.function
        function.linkage = "internal"
        function.attributes.add("noinline")
        return function

    def choose(self, entry: EntryPoint, chooser: KernelInfo) -> Any:
        """If the chooser refuses the sizes, any variant will say why."""
        builder, offsets = entry.builder, chooser.signature.offsets
        sizes, first_result = builder.alloca(I64, offsets.size_words), offsets.result_shapes[0].start
        sizes.type = POINTER
        for position in range(first_result):
            builder.store(entry.read(entry.argument, position), entry.word(sizes, position))
        builder.store(I64(-1), entry.word(sizes, first_result))
        builder.call(self.internal(Prepare, chooser, "choose_variant"), [sizes])
        return entry.read(sizes, first_result)

    def branch(self, entry: EntryPoint, choice: Any, kind: type[Prepare | Run]) -> None:
        """Call the chosen variant's entry point of this kind."""
        builder = entry.builder
        blocks = {key: builder.append_basic_block("variant") for key in self.variants}
        switch = builder.switch(choice, next(iter(blocks.values())))
        for key, block in blocks.items():
            switch.add_case(I64(key), block)
            builder.position_at_end(block)
            function = self.internal(kind, self.variants[key], f"{kind.__name__.lower()}_variant_{key}")
            status = builder.call(function, [entry.argument])
            builder.ret(status) if kind is Prepare else builder.ret_void()
