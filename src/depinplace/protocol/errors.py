"""The one error that reaches the user as a message."""


class CannotCheck(Exception):
    """A cause that the user can act on. Its text is shown without a traceback."""
