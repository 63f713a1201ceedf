"""The error for an FPR that makes no sense."""


class InvalidFpr(ValueError):
    """Its text names the object at fault and the cause."""
