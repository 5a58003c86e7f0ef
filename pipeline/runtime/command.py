"""What every command shares: its flags and help, its signals, and its exit status."""

import contextlib
import io
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from pipeline.errors import Failure, Stopped
from pipeline.runtime import flags, streams
from pipeline.runtime.schema import Values

# Ctrl-C, a scheduler's stop, a closed terminal, and the warnings that Slurm and others send first.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)

_running, _leaving = threading.Event(), threading.RLock()


def run(
    main: Callable[[Values], object],
    usage: str,
    groups: Sequence[type],
    common: Sequence[str] = (),
    takes_arguments: bool = False,
) -> NoReturn:
    """Calls `main` with the flags that were given, and exits with the status of its outcome."""
    _running.set()
    streams.survive_closed_stderr()
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may lack a class name's letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    show_messages()
    catch_stop_signals(_stop_at_once)
    try:
        given = flags.parse(groups, sys.argv[1:], takes_arguments)
        if given.keys() & {"h", "help"}:
            print(usage.rstrip(), *flags.help_lines(groups, common), sep="\n")
        else:
            main(given)
        leave(None)
    except Failure as failure:
        leave(failure)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os._exit(128 + signal.SIGPIPE)


def is_running() -> bool:
    """Whether this process is one of our commands, and not a user's program."""
    return _running.is_set()


def catch_stop_signals(handler: Callable[..., object]) -> dict[int, Any]:
    """Returns the handlers that were replaced.

    Of the signals that need not mean "stop", one that is ignored (as under `nohup`) or that the
    calling program handles is left alone.
    """
    return {
        number: signal.signal(number, handler)
        for number in STOP_SIGNALS
        if number in (signal.SIGINT, signal.SIGTERM)
        or signal.getsignal(number) in (signal.SIG_DFL, _stop_at_once)
    }


def _stop_at_once(*_: object) -> NoReturn:
    leave(Stopped("Stopped. Run it again to go on."))


def show_messages() -> None:
    """Sends the messages of both packages to standard error, as plain lines."""
    for package in ("pipeline", "trainer"):
        logger = logging.getLogger(package)
        if not logger.handlers:
            logger.addHandler(logging.StreamHandler())
            logger.setLevel(logging.INFO)
            logger.propagate = False


def leave(failure: Failure | None) -> NoReturn:
    """Ends the process at once: TensorFlow's own shutdown takes seconds after a lost peer."""
    _leaving.acquire()  # Of two threads, only the first speaks.
    if failure:
        with contextlib.suppress(OSError):
            os.write(2, f"{failure}\n".encode(errors="backslashreplace"))
    elif sys.stdout:
        sys.stdout.flush()
    os._exit(failure.exit_status if failure else 0)
