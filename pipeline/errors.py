"""The ways in which a command ends early, each with a short message and an exit status."""


class Failure(Exception):
    """The machine let us down, as with a full disk. A retry may work."""

    exit_status = 1


class InputError(Failure, ValueError):
    """A bad flag, recipe or data set. The message names the cause and the fix."""

    exit_status = 2


class Diverged(Failure):
    """The loss is no longer finite."""

    exit_status = 3


class Stopped(Failure):
    """A signal or a passing fault stopped the work, and the same command goes on with it."""

    exit_status = 75


class ReadFailure(Stopped):
    """A file could not be read, even after retries. That says nothing about what it holds."""
