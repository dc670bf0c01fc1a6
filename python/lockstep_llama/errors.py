"""The package's exception."""


class LockstepError(RuntimeError):
    """The input is bad, or the model would not be computed by the plugin. The message names the cause."""
