"""How a call ends."""

from enum import IntEnum

from kvell.errors import KvellError


class Status(IntEnum):
    """LLM-DataDist's status codes, without their prefix `LLM_`."""

    SUCCESS = 0
    FAILED = 0xFFFFFFFF
    WAIT_PROC_TIMEOUT = 0x5010B001
    KV_CACHE_NOT_EXIST = 0x5010B002
    PARAM_INVALID = 0x5010B005
    NOT_YET_LINK = 0x5010B007
    ALREADY_LINK = 0x5010B008
    LINK_FAILED = 0x5010B009
    UNLINK_FAILED = 0x5010B00A
    NOTIFY_PROMPT_UNLINK_FAILED = 0x5010B00B
    CLUSTER_NUM_EXCEED_LIMIT = 0x5010B00C
    PROCESSING_LINK = 0x5010B00D
    DEVICE_OUT_OF_MEMORY = 0x5010B00E
    EXIST_LINK = 0x5010B018
    FEATURE_NOT_ENABLED = 0x5010B019
    TIMEOUT = 0x5010B01A
    LINK_BUSY = 0x5010B01B
    OUT_OF_MEMORY = 0x5010B01C


class TransferError(KvellError):
    """A call of `kvell.transfer` failed with `status`."""

    def __init__(self, status: Status, message: str) -> None:
        super().__init__(status, message)
        self.status = status
        self.message = message

    def __str__(self) -> str:
        return f"{self.status.name}: {self.message}"


def invalid(message: str) -> TransferError:
    return TransferError(Status.PARAM_INVALID, message)
