"""Asks a local proxy for a chat completion, as a stream. It needs no package of OpenAI's."""

import contextlib
import http.client
import json
from collections.abc import Generator, Mapping
from http import HTTPStatus
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from grt.errors import Error, GpuError, InputError, LinkError

_LOST = "the connection to the proxy was lost; start again"


class ContextFull(InputError):
    """The messages leave no room for an answer in the model's context."""


_ERRORS: dict[str, type[Error]] = {
    "context_length_exceeded": ContextFull,
    **dict.fromkeys(("host_lost", "model_not_released", "rate_limit_exceeded"), LinkError),
}


class Piece(NamedTuple):
    """What one event of the stream adds."""

    text: str
    finish_reason: str | None
    usage: Mapping[str, Any] | None


def stream_chat(url: str, request: Mapping[str, object], key: str = "") -> Generator[Piece]:
    """Yields the pieces of the answer. Closing the generator hangs up, which cancels the request."""
    body = json.dumps(
        {"model": "local", "stream": True, "stream_options": {"include_usage": True}, **request}
    )
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
    with contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc)) as connection:
        try:
            connection.request("POST", "/v1/chat/completions", body, headers)
            response = connection.getresponse()
            if response.status != HTTPStatus.OK:
                raise _error(json.load(response)["error"], response.status)
            for line in response:
                if line.strip() == b"data: [DONE]":
                    return
                if line.startswith(b"data:") and line.endswith(b"\n"):
                    yield _piece(json.loads(line.removeprefix(b"data:")))
        except (OSError, http.client.HTTPException):
            raise LinkError(_LOST) from None
    raise LinkError(_LOST)


def _piece(event: Mapping[str, Any]) -> Piece:
    if "error" in event:
        raise _error(event["error"], HTTPStatus.BAD_GATEWAY)
    choice = event["choices"][0] if event["choices"] else {"delta": {}}
    return Piece(choice["delta"].get("content") or "", choice.get("finish_reason"), event.get("usage"))


def _error(error: Mapping[str, str], status: int) -> Error:
    usual = InputError if status == HTTPStatus.BAD_REQUEST else GpuError
    return _ERRORS.get(error["code"], usual)(error["message"])
