"""The error for an FPR that makes no sense."""


class InvalidFpr(ValueError):
    """An FPR makes no sense. The text names the object at fault and the cause."""
