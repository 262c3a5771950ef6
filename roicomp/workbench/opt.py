"""`roicomp opt`: xDSL's own driver, with located errors and no output from a run that fails."""

import io
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import IO

from xdsl.dialects.builtin import ModuleOp
from xdsl.xdsl_opt_main import xDSLOptMain

from roicomp.backend.targets import find_target
from roicomp.compiler.files import write_files
from roicomp.errors import ScheduleError
from roicomp.ir.text.locations import apply_with_notes
from roicomp.ir.text.names import name_the_rest
from roicomp.ir.text.parsing import Source, load_users_ops
from roicomp.schedules.pipeline import Pipeline
from roicomp.schedules.schedule import Schedule
from roicomp.workbench.extensions import add_load_option, list_passes, load


class _Output(io.StringIO):
    def close(self) -> None:
        """The driver closes its output, which is yet to be read."""


class Opt(xDSLOptMain):
    def __init__(self, args: Sequence[str]):
        self.source: Source | None = None
        self.output = _Output()
        super().__init__("Apply passes to IR text, with xDSL's driver.", args)
        self.to_file = self.args.output_file not in (None, "-")
        if self.args.input_file == "-":
            self.args.input_file = None

    def register_all_arguments(self, arg_parser: ArgumentParser) -> None:
        arg_parser.prog = "roicomp opt"
        super().register_all_arguments(arg_parser)
        add_load_option(arg_parser)
        list_passes(arg_parser)

    def setup_pipeline(self) -> None:
        """xDSL's driver still gives the callback, which verifies, prints and times."""
        load(self.args.load)
        load_users_ops(self.ctx)
        self.schedule, self.args.passes = Schedule.parse(self.args.passes), ""
        super().setup_pipeline()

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
        """As a schedule would run them, except that the program stays on the stage of the last."""
        between, previous = self.pipeline.callback, None
        assert between is not None
        with self.blamed():
            between(None, prog, None)
            for each, _ in Pipeline(prog, find_target("cpu"), "dense").of(self.schedule.passes):
                between(previous, prog, each)
                apply_with_notes(each, self.ctx, prog)
                previous = each
            between(previous, prog, None)

    def output_resulting_program(self, prog: ModuleOp) -> str:
        name_the_rest(prog)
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
