"""Failures that the command line reports as one message, with no traceback."""


class BatonError(Exception):
    """The message names the cause and, where there is one, the fix."""

    exit_code = 1


class RolledBackError(BatonError):
    """Trying the same change again would only interrupt the service again."""

    exit_code = 3


class UnreachableError(BatonError):
    """The cluster gave no answer."""


class SettingsError(BatonError):
    pass
