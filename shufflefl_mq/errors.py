"""The exception that is shown to users without a traceback."""


class UserError(ValueError):
    """Invalid input or configuration. The message names the cause and the fix, and commands exit with status 2."""
