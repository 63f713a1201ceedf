"""The error with which a platform refuses a share."""

from typing import Literal


class Refusal(Exception):
    """A request cannot be met. The text is for the operator."""

    def __init__(self, cause: str, code: Literal["", "tunnel-id-taken"] = "") -> None:
        super().__init__(cause)
        self.code: Literal["", "tunnel-id-taken"] = code
