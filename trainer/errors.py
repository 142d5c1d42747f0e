"""The failures that the commands tell apart."""


class InputError(Exception):
    """Something that the user gave is wrong. Commands print the message alone and exit 2."""

    exit_status = 2


class RunError(Exception):
    """A failure whose message says it all. Commands print it with no traceback and exit 1."""

    exit_status = 1


class RunStopped(RunError):
    """A signal stopped the run, and it saved. The status is EX_TEMPFAIL, on which a script may requeue it."""

    exit_status = 75


class RewardError(RunError):
    """The user's reward function failed. The message quotes it, so its words prove nothing about memory."""
