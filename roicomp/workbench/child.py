"""Running code that may crash or hang. A fork pickles nothing, so any function or pass works."""

import faulthandler
import multiprocessing
import pickle
import signal
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from roicomp.errors import Error

Result = TypeVar("Result")


class Crash(Exception):
    """The child died or ran out of time."""


def in_child(work: Callable[[], Result], timeout: float) -> Result:
    """What `work` returns or raises in a copy of this process."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_serve, args=(work, sender), daemon=True)
    with receiver:
        with sender:
            child.start()
        try:
            if not receiver.poll(timeout):
                raise Crash(f"it did not finish in {timeout:g} s")
            failed, outcome = receiver.recv()
            child.join(timeout)  # it flushes what the work printed
        except EOFError:
            child.join(timeout)
            code = child.exitcode or 0
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            raise Crash(f"it killed the process ({cause})") from None
        finally:
            child.kill()
            child.join()
    if failed:
        raise outcome
    return outcome


def _serve(work: Callable[[], Any], sender: Any) -> None:
    faulthandler.disable()  # the parent reports a crash, and handles Ctrl-C
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        sender.send((False, work()))
    except Exception as error:
        trace = traceback.format_exc()
        try:
            portable = pickle.loads(pickle.dumps(error))
        except Exception:
            portable = RuntimeError(repr(error))
        if not isinstance(error, Error):
            portable.add_note(f"In the child process:\n{trace}")
        sender.send((True, portable))
