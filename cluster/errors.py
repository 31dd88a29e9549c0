"""Failures that the command line reports as one message, with no traceback."""


class BatonError(Exception):
    """The message names the cause and, where there is one, the fix."""


class SettingsError(BatonError):
    pass
