"""Defines `ApiError`, an error in the shape that OpenAI's clients read, and turns every failure into one."""

import sys
from collections.abc import Mapping

from cloud_recorder.tracebacks import redacted_traceback
from grt.errors import Error, GpuError, InputError, TrustError
from grt.hosted.errors import BudgetSpent, HostBusy, HostChanged, NotAdmitted, NotReleased

RETRY_SOON = {"Retry-After": "1"}
_FINAL = {"X-Should-Retry": "false"}  # OpenAI's clients would otherwise repeat any 429 or 5xx.

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
# The first class that fits gives the status, the code and the headers.
_ANSWERS: tuple[tuple[type[Error], int, str, Mapping[str, str]], ...] = (
    (InputError, 400, "invalid_value", {}),
    (NotAdmitted, 403, "not_admitted", {}),
    (BudgetSpent, 429, "insufficient_quota", _FINAL),
    (HostBusy, 429, "rate_limit_exceeded", RETRY_SOON),
    (NotReleased, 503, "model_not_released", {}),
    (HostChanged, 502, "host_changed", _FINAL),
    (TrustError, 502, "host_not_trusted", _FINAL),
    (GpuError, 502, "model_failed", {}),
    (Error, 502, "host_lost", {}),
)


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param
        self.headers = headers or {}

    def body(self) -> dict[str, object]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        if self.code == "insufficient_quota":
            kind = self.code
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def invalid(param: str | None, message: str, code: str = "invalid_value") -> ApiError:
    return ApiError(400, code, message, param)


def as_api_error(error: Exception) -> ApiError:
    """Returns what the client is told. A bug also goes to stderr, less its message, which is private."""
    if isinstance(error, ApiError):
        return error
    for kind, status, code, headers in _ANSWERS:
        if isinstance(error, kind):
            return ApiError(status, code, str(error), headers=headers)
    print("a request met a bug in grt:", *redacted_traceback(error), sep="\n  ", file=sys.stderr, flush=True)
    return ApiError(500, "internal_error", "the proxy has met a bug; report what it has printed on stderr")
