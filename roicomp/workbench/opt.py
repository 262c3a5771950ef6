"""`roicomp opt`: xDSL's own driver, with located errors and no output from a run that fails."""

import io
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import IO

from xdsl.dialects.builtin import ModuleOp
from xdsl.utils.exceptions import ArgSpecParseError
from xdsl.xdsl_opt_main import xDSLOptMain

from roicomp.compiler.files import write_files
from roicomp.errors import ScheduleError
from roicomp.ir.text import Source
from roicomp.schedules.registry import PASSES


class _Output(io.StringIO):
    def close(self) -> None:
        """The driver closes its output, which is yet to be read."""


class Opt(xDSLOptMain):
    def __init__(self, args: Sequence[str]):
        self.source: Source | None = None
        self.output = _Output()
        try:
            super().__init__("Apply passes to IR text. roicomp's are those that start with roi-.", args)
        except (ArgSpecParseError, ValueError) as error:
            raise ScheduleError(f"{str(error).strip()}\nroicomp's passes are {', '.join(PASSES)}") from None
        self.to_file = self.args.output_file not in (None, "-")

    def register_all_arguments(self, arg_parser: ArgumentParser) -> None:
        arg_parser.prog = "roicomp opt"
        super().register_all_arguments(arg_parser)

    def get_input_stream(self) -> tuple[IO[bytes], str]:
        stream, suffix = super().get_input_stream()
        return stream, suffix if suffix in self.available_frontends else "mlir"

    def parse_chunk(self, chunk: IO[bytes], file_extension: str, start_offset: int = 0) -> ModuleOp | None:
        args = self.args
        if args.parsing_diagnostics or args.verify_diagnostics or args.no_implicit_module or args.frontend:
            return super().parse_chunk(chunk, file_extension, start_offset)  # these rely on xDSL's own errors
        self.source = Source(chunk.read(), self.get_input_name(), start_offset)
        return self.source.parse(self.ctx)

    def apply_passes(self, prog: ModuleOp) -> None:
        with self.blamed():
            super().apply_passes(prog)

    def output_resulting_program(self, prog: ModuleOp) -> str:
        with self.blamed():
            return super().output_resulting_program(prog)

    def blamed(self) -> AbstractContextManager[None]:
        return self.source.blamed(ScheduleError) if self.source else nullcontext()

    def prepare_output(self) -> IO[str]:
        return self.output if self.to_file else sys.stdout

    def run(self) -> None:
        super().run()
        if self.to_file:
            write_files({Path(self.args.output_file): self.output.getvalue().encode()})
