"""The one exception that stands for bad input rather than a bug."""


class UserError(ValueError):
    """Something is wrong with the user's files or arguments, and the message says what.

    The command line prints the message alone, with no traceback.
    """
