"""The exception for errors that the user can correct."""


class Acc3DError(ValueError):
    """Invalid input. The message names the cause; the command line prints it with no traceback."""
