"""The error with which a platform refuses a share."""

from typing import Literal

Code = Literal["", "tunnel-id-taken", "border-id-taken", "needs-sets"]


class Refusal(Exception):
    """A request cannot be met. The text is for the operator."""

    def __init__(self, cause: str, code: Code = "") -> None:
        super().__init__(cause)
        self.code: Code = code
