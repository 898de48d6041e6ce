"""Serves OpenAI's routes over HTTP. It logs no request, and keeps none."""

import asyncio
import base64
import contextlib
import hashlib
import logging
import socket
import time
from collections.abc import AsyncIterator

import numpy as np
from aiohttp import web
from aiohttp.typedefs import Handler

from cloud_recorder.server.http_server import InactiveConnections, accepting
from grt.errors import InputError
from grt.hosted.client import HostedClient, VerifiedModel
from grt.hosted.embeddings import Embedder
from grt.hosted.proxy import bodies
from grt.hosted.proxy.access import Access
from grt.hosted.proxy.bodies import MAX_BODY_SIZE, ChatBody, CompletionBody, EmbeddingBody
from grt.hosted.proxy.completions import Completer
from grt.hosted.proxy.errors import RETRY_SOON, ApiError, as_api_error, invalid
from grt.hosted.proxy.replies import CompletionReply, Label, StreamedReply, WholeReply, json_response

MAX_REQUESTS = 128  # under way at once
READ_SECONDS = 60.0  # for a connection's first request to be let in, and for any body

_MAX_STRANGERS = 512  # connections on which no request has been let in yet
_HTTP_OPTIONS = {
    "handler_cancellation": True,  # A client that hangs up cancels its request.
    "auto_decompress": False,
    "logger": logging.Logger(__name__, logging.CRITICAL),  # aiohttp would quote a malformed request.
}
_HUNG_UP = 499  # the status of a response that nobody is left to read
_ROUTES = "/v1/models, /v1/chat/completions, /v1/completions and /v1/embeddings"


def label_of(attested: VerifiedModel) -> Label:
    """Names the model and any adapter by owner and card. The fingerprint also covers the TEE's code."""
    cover, adapter, tee = attested.welcome.cover, attested.welcome.adapter, attested.tee
    name = f"{cover.owner.name}-{cover.card[:16]}"
    parts = [cover.card, tee.measurement, tee.configuration.engine]
    if adapter:
        name += f"+{adapter.owner.name}-{adapter.digest()[:16]}"
        parts.append(adapter.digest())
    return Label(name, f"fp_{hashlib.sha256(' '.join(parts).encode()).hexdigest()[:10]}")


class Proxy:
    """The aiohttp application for one hosted model. Making it reads the tokeniser, which takes a while."""

    def __init__(self, client: HostedClient, attested: VerifiedModel, access: Access, pad: int) -> None:
        conversations = attested.welcome.conversations
        self.label = label_of(attested)
        self._model = (
            Completer(client, conversations, pad) if conversations else Embedder(client, attested, pad > 1)
        )
        self._listing = {
            "id": self.label.model,
            "object": "model",
            "created": int(time.time()),
            "owned_by": attested.welcome.cover.owner.name,
            **({"max_model_len": conversations.context} if conversations else {}),
        }
        self._access = access
        self._under_way: set[asyncio.Transport] = set()
        self.strangers = InactiveConnections(_MAX_STRANGERS, READ_SECONDS)
        self.app = web.Application(
            middlewares=[self._guard], client_max_size=MAX_BODY_SIZE, handler_args=_HTTP_OPTIONS
        )
        self.app.on_response_prepare.append(self._add_headers)
        self.app.router.add_get("/v1/models", self._list_models)
        self.app.router.add_get("/v1/models/{name:.+}", self._show_model)
        self.app.router.add_post("/v1/chat/completions", self._chat)
        self.app.router.add_post("/v1/completions", self._continue)
        self.app.router.add_post("/v1/embeddings", self._embed)

    async def abort_requests(self) -> None:
        for transport in self._under_way:
            transport.abort()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        transport = request.transport
        if not transport:
            return web.Response(status=_HUNG_UP)
        self._under_way.add(transport)
        try:
            if self._access.is_preflight(request):
                return web.Response(status=204)
            self._access.check(request)
            self.strangers.remove(transport)
            _require_route(request)
            if len(self._under_way) > MAX_REQUESTS:
                message = f"the proxy has {MAX_REQUESTS} requests under way; try again when one has ended"
                raise ApiError(429, "rate_limit_exceeded", message, headers=RETRY_SOON)
            return await handler(request)
        except ConnectionError:
            return web.Response(status=_HUNG_UP)
        except Exception as failure:
            error = as_api_error(failure)
            return json_response(error.body(), error.status, error.headers)
        finally:
            self._under_way.discard(transport)

    async def _add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        response.headers.update({"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"})
        response.headers.update(self._access.cors_headers(request))

    async def _list_models(self, _: web.Request) -> web.Response:
        return json_response({"object": "list", "data": [self._listing]})

    async def _show_model(self, _: web.Request) -> web.Response:
        return json_response(self._listing)

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        return await self._complete(request, ChatBody)

    async def _continue(self, request: web.Request) -> web.StreamResponse:
        return await self._complete(request, CompletionBody)

    async def _complete(
        self, request: web.Request, kind: type[ChatBody | CompletionBody]
    ) -> web.StreamResponse:
        if not isinstance(self._model, Completer):
            raise invalid("model", "the hosted model writes no text; use /v1/embeddings", "unsupported_model")
        body = await _read(request, kind)
        reply: CompletionReply = WholeReply(self.label, kind is ChatBody)
        if body.stream:
            reply = StreamedReply(self.label, kind is ChatBody, request, body.stream_options.include_usage)
        try:
            usage = await self._model.complete(body, reply)
        except ConnectionError:
            raise
        except Exception as failure:
            return await reply.fail(as_api_error(failure))
        return await reply.finish(usage)

    async def _embed(self, request: web.Request) -> web.Response:
        if not isinstance(self._model, Embedder):
            message = "the hosted model gives no embeddings; use /v1/chat/completions or /v1/completions"
            raise invalid("model", message, "unsupported_model")
        body = await _read(request, EmbeddingBody)
        try:
            vectors, tokens = await self._model.embed(body.inputs())
        except InputError as error:
            raise invalid("input", str(error)) from None
        if body.dimensions not in (None, size := vectors.shape[1]):
            message = f"the model's embeddings have {size} dimensions, and cannot be cut; leave that out"
            raise invalid("dimensions", message, "unsupported_value")
        data = await asyncio.to_thread(_embeddings, vectors, body.encoding_format == "base64")
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return json_response({"object": "list", "data": data, "model": self.label.model, "usage": usage})


@contextlib.asynccontextmanager
async def running(
    client: HostedClient, listener: socket.socket, access: Access | None = None, pad: int = 1
) -> AsyncIterator[Proxy]:
    """Serves on `listener` until the block ends, which cuts off the requests under way.

    It first connects `client`, if that has no connection. The caller closes `client` afterwards.
    """
    access = access or Access()
    access.require_safe_on(listener.getsockname()[0])
    proxy = await asyncio.to_thread(Proxy, client, await client.connect(), access, pad)
    async with accepting(proxy.app, listener, proxy.strangers, proxy.abort_requests):
        yield proxy


def _require_route(request: web.Request) -> None:
    missing = request.match_info.http_exception
    if isinstance(missing, web.HTTPMethodNotAllowed):
        allowed = ", ".join(sorted(missing.allowed_methods))
        raise ApiError(
            405, "method_not_allowed", f"this route takes only {allowed}", headers={"Allow": allowed}
        )
    if missing:
        raise ApiError(404, "unknown_url", f"there is no such route; the proxy offers {_ROUTES}")


async def _read(request: web.Request, kind: type[bodies.Parsed]) -> bodies.Parsed:
    # A page can post a form or plain text anywhere, but its browser asks before it posts JSON.
    if request.content_type != "application/json" or "Content-Encoding" in request.headers:
        message = "the body must be plain JSON; send it with `Content-Type: application/json`, uncompressed"
        raise ApiError(415, "unsupported_media_type", message)
    too_large = f"the body is larger than {MAX_BODY_SIZE >> 20} MiB; send less at once"
    if (request.content_length or 0) > MAX_BODY_SIZE:
        raise ApiError(413, "request_too_large", too_large)
    try:
        async with asyncio.timeout(READ_SECONDS):
            data = await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise ApiError(413, "request_too_large", too_large) from None
    except TimeoutError:
        raise ApiError(408, "timeout", f"the body took over {READ_SECONDS:.0f} s; send it again") from None
    except web.RequestPayloadError:
        raise invalid(None, "the body is cut short or garbled; send it again", "invalid_json") from None
    return await asyncio.to_thread(bodies.parse, data, kind)


def _embeddings(vectors: np.ndarray, as_base64: bool) -> list[dict[str, object]]:
    rows = vectors.astype("<f4")
    values = (base64.b64encode(row.tobytes()).decode() if as_base64 else row.tolist() for row in rows)
    return [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(values)]
