"""The failures that the commands tell apart."""


class InputError(Exception):
    """Something that the user gave is wrong. Commands print the message alone and exit 2."""


class RunError(Exception):
    """A failure whose message says it all. Commands print it with no traceback and exit 1."""


class RewardError(RunError):
    """The user's reward function failed. The message quotes it, so its words prove nothing about memory."""
