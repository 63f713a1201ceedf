"""Whether an FPR makes sense. What a PM's type and configuration mean is the catalogue's job."""

from flowsig.fpr.errors import InvalidFpr
from flowsig.fpr.validate.route import incompleteness, validate, validate_at, validate_fpro

__all__ = ["InvalidFpr", "incompleteness", "validate", "validate_at", "validate_fpro"]
