"""Errors that are reported to the user without a traceback."""


class MolehillError(Exception):
    """Base class of expected errors. The message names the cause and, if possible, the fix."""

    exit_status = 1


class InputError(MolehillError):
    """An argument, the config or an input file is invalid."""

    exit_status = 2
