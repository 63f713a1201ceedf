"""flowbench's error."""


class BenchError(Exception):
    """A measurement cannot be made."""
