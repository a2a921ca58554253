"""The error for whatever the user can put right."""


class GAPAError(ValueError):
    """Bad data, options or files. The message gives the cause, then the remedy.

    The command line prints it without a traceback.
    """
