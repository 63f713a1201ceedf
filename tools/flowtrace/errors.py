"""flowtrace's errors."""


class TraceError(Exception):
    """Probes cannot be sent."""


class BadInput(TraceError):
    """A probe, a host or a setting is wrong."""
