"""What every command shares: absl flags made from a settings class, help, and exit statuses."""

import contextlib
import dataclasses
import logging
import os
import signal
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from absl import flags

from pipeline import schema, streams
from pipeline.errors import Failure, InputError, Stopped

# Ctrl-C, a scheduler's stop, a closed terminal, and the warnings that Slurm and others send first.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def define_flags(settings: type) -> flags.FlagValues:
    """One flag for each field of a dataclass. Values stay text, for `schema.parse` to check."""
    values = flags.FlagValues()
    values.set_gnu_getopt()
    flags.DEFINE_bool("help", None, "Show this help.", values, short_name="h")
    for field in dataclasses.fields(settings):
        define = flags.DEFINE_bool if bool in schema.options(field.type) else flags.DEFINE_string
        define(field.name, None, schema.describe(field), values)
    return values


def run(
    main: Callable[[dict[str, Any]], object],
    usage: str,
    values: flags.FlagValues,
    takes_arguments: bool = False,
) -> NoReturn:
    """Calls `main` with what `parse` finds, and exits with the status of its outcome."""
    streams.survive_closed_stderr()
    show_messages()
    catch_stop_signals(_stop_at_once)
    try:
        given = parse(values, sys.argv[1:], takes_arguments)
        if given.keys() & {"h", "help"}:
            _print_help(usage, values)
        else:
            main(given)
        leave(None)
    except Failure as failure:
        leave(failure)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os._exit(128 + signal.SIGPIPE)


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
    if failure:
        with contextlib.suppress(OSError):
            os.write(2, f"{failure}\n".encode(errors="backslashreplace"))
    elif sys.stdout:
        sys.stdout.flush()
    os._exit(failure.exit_status if failure else 0)


def parse(
    values: flags.FlagValues, words: list[str], takes_arguments: bool = False
) -> dict[str, Any]:
    """The flags that were given, and the other words under "arguments" if those are allowed."""
    try:
        extra = values(["", *words])[1:]
    except flags.UnrecognizedFlagError as error:
        nearest = schema.suggest(error.flagname, values)
        raise InputError(f"There is no flag --{error.flagname}. {nearest}") from None
    except flags.Error as error:
        raise InputError(f"{error}. See --help.") from None
    if extra and not takes_arguments:
        raise InputError(f"Unexpected argument {extra[0]!r}. Write flags as --name=value.")
    given = {name: values[name].value for name in values if values[name].present}
    for name, value in given.items():
        if value == "":
            raise InputError(f"--{name} is empty. Give it a value, or leave it out.")
    return given | ({"arguments": extra} if takes_arguments else {})


def _print_help(usage: str, values: flags.FlagValues) -> None:
    print(usage)
    for name in sorted(set(values) - {"h", "help"}):
        print(f"  --{name}\n{flags.text_wrap(values[name].help, indent=' ' * 6)}")
