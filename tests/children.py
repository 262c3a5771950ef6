"""Running a test's body in a new interpreter, where it may crash, hang, fork or change limits."""

import inspect
import os
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress

PRELUDE = """
import faulthandler, gc, os, signal, sys, threading, time
from contextlib import suppress
import numpy as np
import pytest
import roicomp as rc
faulthandler.enable()
"""


def start(body, *args, **environment):
    """`body` sees only the prelude's names and its arguments, which must be literals."""
    source = textwrap.dedent(inspect.getsource(body))
    return subprocess.Popen(
        [sys.executable, "-c", f"{PRELUDE}\n{source}\n{body.__name__}(*{args!r})"],
        env={**os.environ, "OPENBLAS_NUM_THREADS": "1", **{k: str(v) for k, v in environment.items()}},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def finish(child):
    """Its output. It must exit cleanly, and say nothing on stderr."""
    try:
        output, errors = child.communicate(timeout=120)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL) if os.name == "posix" else child.kill()
    assert (child.returncode, errors) == (0, ""), errors
    return output


def in_child(body, *args, **environment):
    return finish(start(body, *args, **environment))
