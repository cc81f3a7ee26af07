"""One exception class for each error code of the API."""

from typing import Any, ClassVar

import grpc


class LockstepError(Exception):
    """A request failed. After a write, `outcome` is "not_applied" or "unknown"; otherwise it is None."""

    code: ClassVar[str]

    def __init__(self, message: str, outcome: str | None = None) -> None:
        super().__init__(message)
        self.message, self.outcome = message, outcome


class InvalidArgument(LockstepError, ValueError):
    code = "invalid_argument"


class Unauthenticated(LockstepError):
    code = "unauthenticated"


class PermissionDenied(LockstepError):
    code = "permission_denied"


class NotFound(LockstepError):
    code = "not_found"


class AlreadyExists(LockstepError):
    code = "already_exists"


class SnapshotExpired(LockstepError):
    code = "snapshot_expired"


class TooLarge(LockstepError):
    code = "too_large"


class Overloaded(LockstepError):
    code = "overloaded"


class Internal(LockstepError):
    code = "internal"


class Unavailable(LockstepError):
    code = "unavailable"


class DiskFull(LockstepError):
    code = "disk_full"


class NoSuchMethod(NotFound):
    """During a rolling upgrade, another node may have it."""


_BY_CODE = {error.code: error for error in LockstepError.__subclasses__()}

# What gRPC itself reports, where no handler of the server has answered.
_BY_STATUS: dict[grpc.StatusCode, type[LockstepError]] = {
    grpc.StatusCode.UNAVAILABLE: Unavailable,
    grpc.StatusCode.CANCELLED: Unavailable,
    grpc.StatusCode.UNKNOWN: Unavailable,
    grpc.StatusCode.DEADLINE_EXCEEDED: Unavailable,
    grpc.StatusCode.RESOURCE_EXHAUSTED: TooLarge,
    grpc.StatusCode.OUT_OF_RANGE: TooLarge,
}


def from_rpc(failure: Any, address: str) -> LockstepError:
    """Translates a `grpc.RpcError`, blocking or asyncio."""
    trailers = dict(tuple(failure.trailing_metadata() or ()))
    if code := trailers.get("lockstep-code"):
        return _BY_CODE.get(code, Internal)(failure.details(), trailers.get("lockstep-outcome"))
    if failure.code() == grpc.StatusCode.UNIMPLEMENTED:
        return NoSuchMethod(f"{address} runs an older release, or is not Lockstep: {failure.details()}")
    return _BY_STATUS.get(failure.code(), Internal)(f"{address}: {failure.details()}")
