"""Checks whether an FPR makes sense. A PM's type and configuration are the catalogue's job.

Start with `route`, which calls the checks of `objects`, `wiring` and `actions`.
"""

from flowsig.fpr.errors import InvalidFpr
from flowsig.fpr.validate.route import incompleteness, validate, validate_at, validate_fpro

__all__ = ["InvalidFpr", "incompleteness", "validate", "validate_at", "validate_fpro"]
