"""Writes a model's answers as OpenAI's completions: whole, or as a stream of server-sent events."""

import asyncio
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import msgspec
from aiohttp import web

from grt.hosted.proxy.errors import ApiError

FinishReason = Literal["stop", "length"]

_STREAM_HEADERS = {"Content-Type": "text/event-stream; charset=utf-8", "X-Accel-Buffering": "no"}


class Label(NamedTuple):
    """What every answer says of its source."""

    model: str
    system_fingerprint: str


@dataclass
class TokenUsage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0

    def body(self) -> dict[str, object]:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }


def json_response(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> web.Response:
    data = msgspec.json.encode(body)
    return web.Response(body=data, status=status, headers=headers, content_type="application/json")


class CompletionReply(ABC):
    """The response to one request, which may have several choices."""

    def __init__(self, label: Label, is_chat: bool, chat_object: str) -> None:
        self._is_chat = is_chat
        self._heading = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": chat_object if is_chat else "text_completion",
            "created": int(time.time()),
            **label._asdict(),
        }

    @abstractmethod
    async def add(self, index: int, text: str, finish_reason: FinishReason | None = None) -> None:
        """Takes a choice's next text, which is its last if it comes with a reason."""

    @abstractmethod
    async def finish(self, usage: TokenUsage) -> web.StreamResponse: ...

    async def fail(self, error: ApiError) -> web.StreamResponse:
        raise error


class WholeReply(CompletionReply):
    def __init__(self, label: Label, is_chat: bool) -> None:
        super().__init__(label, is_chat, "chat.completion")
        self._pieces: dict[int, list[str]] = {}
        self._choices: dict[int, dict[str, object]] = {}

    async def add(self, index: int, text: str, finish_reason: FinishReason | None = None) -> None:
        self._pieces.setdefault(index, []).append(text)
        if finish_reason:
            whole = "".join(self._pieces.pop(index))
            message = {"role": "assistant", "content": whole, "refusal": None}
            content = {"message": message} if self._is_chat else {"text": whole}
            self._choices[index] = _choice(index, content, finish_reason)

    async def finish(self, usage: TokenUsage) -> web.StreamResponse:
        choices = [self._choices[index] for index in sorted(self._choices)]
        return json_response(self._heading | {"choices": choices, "usage": usage.body()})


class StreamedReply(CompletionReply):
    """The stream opens with the first token, so that any earlier error can have its own HTTP status."""

    def __init__(self, label: Label, is_chat: bool, request: web.Request, include_usage: bool) -> None:
        super().__init__(label, is_chat, "chat.completion.chunk")
        if include_usage:
            self._heading["usage"] = None
        self._request = request
        self._response = web.StreamResponse(headers=_STREAM_HEADERS)
        self._writing = asyncio.Lock()
        self._choices_begun = 0

    async def add(self, index: int, text: str, finish_reason: FinishReason | None = None) -> None:
        events = b""
        # OpenAI's client fails on a choice that begins before those of a lower index.
        while self._is_chat and self._choices_begun <= index:
            events += self._chunk(self._choices_begun, {"delta": {"role": "assistant", "content": ""}})
            self._choices_begun += 1
        if text:
            events += self._chunk(index, {"delta": {"content": text}} if self._is_chat else {"text": text})
        if finish_reason:
            events += self._chunk(index, {"delta": {}} if self._is_chat else {"text": ""}, finish_reason)
        await self._write(events)

    async def finish(self, usage: TokenUsage) -> web.StreamResponse:
        last = self._heading | {"choices": [], "usage": usage.body()}
        await self._write((_event(last) if "usage" in self._heading else b"") + b"data: [DONE]\n\n")
        return self._response

    async def fail(self, error: ApiError) -> web.StreamResponse:
        if not self._response.prepared:
            raise error
        await self._write(_event(error.body()))
        return self._response

    def _chunk(self, index: int, content: Mapping[str, object], reason: FinishReason | None = None) -> bytes:
        return _event(self._heading | {"choices": [_choice(index, content, reason)]})

    async def _write(self, events: bytes) -> None:
        async with self._writing:
            await self._response.prepare(self._request)
            if events:
                await self._response.write(events)


def _choice(index: int, content: Mapping[str, object], reason: FinishReason | None) -> dict[str, object]:
    return {"index": index, **content, "logprobs": None, "finish_reason": reason}


def _event(body: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(body)
