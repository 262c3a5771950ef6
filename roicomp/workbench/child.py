"""Running code that may crash or hang, in another process."""

import ctypes
import faulthandler
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from roicomp.errors import Error
from roicomp.runtime.threads import get_num_threads, set_num_threads

Built = TypeVar("Built")
Result = TypeVar("Result")
Outcome = tuple[bool, Any]
"""Whether the work failed, and what it raised or returned."""

CAN_FORK = hasattr(os, "fork")


class Crash(Exception):
    """The child died or ran out of time."""


def in_child(build: Callable[[], Built], use: Callable[[Built], Result], timeout: float) -> Result:
    """What `use(build())` returns or raises.

    A fork pickles nothing, so any function or pass works in it. Windows has none: there `build` runs in this
    process, and `use` and what was built are pickled for a new one.
    """
    failed, outcome = _forked(lambda: use(build()), timeout) if CAN_FORK else _spawned(use, build(), timeout)
    if failed:
        raise outcome
    return outcome


def _died(code: int) -> Crash:
    cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
    return Crash(f"it killed the process ({cause})")


def _forked(work: Callable[[], Any], timeout: float) -> Outcome:
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(_attempt(work)), daemon=True)
    with receiver:
        with sender:
            child.start()
        try:
            if not receiver.poll(timeout):
                raise Crash(f"it did not finish in {timeout:g} s")
            outcome = receiver.recv()
            child.join(timeout)  # it flushes what the work printed
        except EOFError:
            child.join(timeout)
            raise _died(child.exitcode or 0) from None
        finally:
            child.kill()
            child.join()
    return outcome


def _spawned(use: Callable[[Any], Any], built: Any, timeout: float) -> Outcome:
    """Not by multiprocessing, which would run the user's script again."""
    command = [sys.executable, "-P", "-c", f"from {__name__} import _serve; _serve()"]
    task = pickle.dumps((use, built, get_num_threads()))
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        done = subprocess.run(command, input=task, stdout=subprocess.PIPE, env=environment, timeout=timeout)
    except subprocess.TimeoutExpired:
        raise Crash(f"it did not finish in {timeout:g} s") from None
    if done.returncode:
        raise _died(done.returncode)
    return pickle.loads(done.stdout)


def _serve() -> None:
    use, built, threads = pickle.load(sys.stdin.buffer)
    set_num_threads(threads)
    if sys.platform == "win32":
        # Windows would unwind a fault through the kernel's frames, which have no tables for that, and hang.
        handler = ctypes.WINFUNCTYPE(ctypes.c_long, ctypes.POINTER(ctypes.POINTER(ctypes.c_uint32)))(
            _on_fault
        )
        ctypes.windll.kernel32.AddVectoredExceptionHandler(1, handler)
    pickle.dump(_attempt(lambda: use(built)), sys.stdout.buffer)
    sys.stdout.flush()
    os._exit(0)  # while the handler is still alive


def _on_fault(exception: Any) -> int:
    """Windows' exception codes from 0xC0000000 are the processor's faults. Others go on to their handlers."""
    if exception[0][0] >> 28 == 0xC:
        os._exit(1)
    return 0


def _attempt(work: Callable[[], Any]) -> Outcome:
    faulthandler.disable()  # the parent reports a crash, and handles Ctrl-C
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        return False, work()
    except Exception as error:
        trace = traceback.format_exc()
        try:
            portable = pickle.loads(pickle.dumps(error))
        except Exception:
            portable = RuntimeError(repr(error))
        if not isinstance(error, Error):
            portable.add_note(f"In the child process:\n{trace}")
        return True, portable
