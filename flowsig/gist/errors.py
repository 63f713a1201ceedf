"""GIST's error catalogue (RFC 5971, A.4)."""

from enum import Enum, IntEnum

PROTOCOL_ERROR = 2
PERMANENT_FAILURE = 4


class Fault(Enum):
    """The errors of the catalogue. Each value is the error's class, code and subcode."""

    UNKNOWN_VERSION = PROTOCOL_ERROR, 1, 0
    UNKNOWN_TYPE = PROTOCOL_ERROR, 1, 1
    INVALID_R_FLAG = PROTOCOL_ERROR, 1, 2
    INCORRECT_MESSAGE_LENGTH = PROTOCOL_ERROR, 1, 3
    INVALID_E_FLAG = PROTOCOL_ERROR, 1, 4
    INVALID_C_FLAG = PROTOCOL_ERROR, 1, 5
    HOP_LIMIT_EXCEEDED = PERMANENT_FAILURE, 2, 0
    INCORRECT_ENCAPSULATION = PROTOCOL_ERROR, 3, 0
    INCORRECTLY_DELIVERED_MESSAGE = PROTOCOL_ERROR, 4, 0
    NO_ROUTING_STATE = PROTOCOL_ERROR, 5, 0
    UNKNOWN_NSLP = PERMANENT_FAILURE, 6, 0
    ENDPOINT_FOUND = PERMANENT_FAILURE, 7, 0
    DUPLICATE_OBJECT = PROTOCOL_ERROR, 9, 0
    UNRECOGNISED_OBJECT = PROTOCOL_ERROR, 9, 1
    MISSING_OBJECT = PROTOCOL_ERROR, 9, 2
    INVALID_OBJECT_TYPE = PROTOCOL_ERROR, 9, 3
    INVALID_EXTENSIBILITY_FLAGS = PROTOCOL_ERROR, 9, 5
    INCORRECT_LENGTH = PROTOCOL_ERROR, 10, 0
    VALUE_NOT_SUPPORTED = PROTOCOL_ERROR, 10, 1
    INVALID_FLAG_COMBINATION = PROTOCOL_ERROR, 10, 2
    EMPTY_LIST = PROTOCOL_ERROR, 10, 3
    INVALID_COOKIE = PROTOCOL_ERROR, 10, 4
    STACK_MISMATCH = PROTOCOL_ERROR, 10, 5
    MRI_TOO_WILD = PERMANENT_FAILURE, 12, 0

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


class InfoType(IntEnum):
    """The kinds of additional information in an error object."""

    MESSAGE_LENGTH = 1
    MTU = 2
    OBJECT_TYPE = 3
    OBJECT_VALUE = 4


Info = tuple[int, bytes]


class GistError(ValueError):
    """A message is faulty. The exception holds all that an Error message about it must carry."""

    def __init__(self, fault: Fault, comment: str = "", infos: tuple[Info, ...] = ()) -> None:
        super().__init__(f"{fault}: {comment}" if comment else str(fault))
        self.fault = fault
        self.comment = comment
        self.infos = infos
