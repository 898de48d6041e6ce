"""OpenAI's own client talks to `grt proxy`, and through it to a real host and TEE."""

import asyncio
import contextlib
import http.client
import json
import signal
import socket
from types import SimpleNamespace
from unittest.mock import AsyncMock

import openai
import pytest
from tokenizers import Tokenizer

from client_tee.protocol import party_messages as messages
from grt.cli import proxy as command
from grt.errors import InputError
from grt.hosted.client import Answer
from grt.hosted.errors import HostBusy
from grt.hosted.link import TeeLink
from grt.hosted.proxy import bodies, server
from grt.hosted.proxy.access import Access
from grt.sealed import Sampling
from support.commands import WAIT_SECONDS, descendants, is_running, wait_until
from support.hosting import UNCONFINED, Parties, listening, tiny_chat_model

CONTEXT = 400
END = "Z"  # an end token that has text
SECRET = "Quixotlan"
HELLO = [{"role": "user", "content": SECRET}]
JSON = {"Content-Type": "application/json"}
WILD = {"temperature": 100, "seed": 1, "max_tokens": 30}  # Every token is about as likely.
STUCK = {"temperature": 0, "presence_penalty": -100}  # The first token repeats until there is no more room.
ENDLESS = STUCK | {"n": bodies.MAX_CHOICES, "stream": True}

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # of /v1/completions


@pytest.fixture(scope="module")
def hosted(tmp_path_factory):
    world = Parties(tmp_path_factory.mktemp("proxy"), ("alice", "bob", "carol", "stranger"))
    model = tiny_chat_model(world.folder / "model")
    words = Tokenizer.from_file(str(model / "tokenizer.json"))
    config = json.loads((model / "config.json").read_text()) | {"eos_token_id": words.token_to_id(END)}
    (model / "config.json").write_text(json.dumps(config))
    sealed = world.seal(f"hf:{model}", "--hide-architecture", "--context", CONTEXT, "--conversations", 3)
    # A request's choices would fill the slots, so they must also wait for the host's limit.
    with listening(world.host, "host", sealed, "--per-user", 2) as (url, _):
        world.release(url, sealed, "alice", "bob", "carol")
        yield SimpleNamespace(world=world, url=url, sealed=sealed, model=model, words=words)


@pytest.fixture(scope="module")
def api(hosted):
    """A client of alice's `grt proxy`, which must end cleanly, having written nothing of any request."""
    alice = hosted.world.devices["alice"]
    with listening(alice, "proxy", hosted.url, UNCONFINED, "--owner", "owner") as (url, process):
        said = (alice.folder / "proxy.log").read_text()
        with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
            yield client
            stream = chat(client, **ENDLESS)
            process.send_signal(signal.SIGTERM)
            with pytest.raises(openai.APIError):
                list(stream)
            assert (process.wait(WAIT_SECONDS), process.stdout.read()) == (0, "")
    assert (alice.folder / "proxy.log").read_text() == said


@contextlib.asynccontextmanager
async def own_proxy(hosted, name="bob", url=None, **options):
    """Yields a client of a proxy that runs in this process."""
    client = hosted.world.client(url or hosted.url, name)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(client.close)
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        await stack.enter_async_context(server.running(client, listener, **options))
        base_url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        async with openai.AsyncOpenAI(base_url=base_url, api_key="unused", max_retries=0) as api:
            yield api


def chat(api, **options):
    return api.chat.completions.create(**{"model": "gpt-4o", "messages": HELLO} | options)


def complete(api, prompt=SECRET, **options):
    return api.completions.create(model="any", prompt=prompt, **options)


def said(completion):
    return [choice.message.content for choice in completion.choices]


def send(api, method="POST", path="/v1/chat/completions", body=None, headers=JSON):
    """Sends what OpenAI's client would not. Returns the response, with its text."""
    with contextlib.closing(http.client.HTTPConnection(api.base_url.host, api.base_url.port)) as connection:
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        response.text = response.read().decode()
        return response


def refusal(response):
    error = json.loads(response.text)["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return response.status, error["code"]


async def tokens_from_the_tee(hosted, prompt, count, **sampling):
    client = hosted.world.client(hosted.url, "bob")
    async with client.generate(hosted.words.encode(prompt).ids, count, Sampling(**sampling)) as answer:
        tokens = [token async for burst in answer for token in burst]
    await client.close()
    return tokens


async def until(condition):
    async with asyncio.timeout(WAIT_SECONDS):
        while not condition():
            await asyncio.sleep(0.01)


def test_it_says_what_it_has_verified_and_lists_that_model(hosted, api):
    (model,) = api.models.list()
    log = (hosted.world.devices["alice"].folder / "proxy.log").read_text()
    assert f"model {model.id.removeprefix('owner-')}" in log and "signed by its owner, owner" in log
    assert "DEVELOPMENT AUTHORITY" in log and "3 conversations together" in log and "does not expire" in log
    assert api.models.retrieve("org/any") == model and model.owned_by == "owner"
    assert chat(api, max_tokens=1).model == model.id


async def test_a_chat_is_the_models_answer_to_the_template_with_every_setting(hosted, api):
    turns = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Hé"}, {"type": "text", "text": "llo"}]},
        {"role": "assistant", "content": "", "refusal": None, "annotations": [], "tool_calls": None},
        {"role": "user", "content": "More"},
    ]
    prompt = "<system>Be brief.\n<user>Héllo\n<assistant>\n<user>More\n<assistant>"
    standard = {"temperature": 1.5, "top_p": 0.9, "presence_penalty": 0.5, "frequency_penalty": 1, "seed": 4}
    extensions = {"top_k": 20, "min_p": 0.02, "repetition_penalty": 1.3}
    tokens = await tokens_from_the_tee(hosted, prompt, 12, **standard, **extensions)
    answer = chat(api, messages=turns, max_completion_tokens=12, **standard, extra_body=extensions)
    assert (said(answer), answer.choices[0].finish_reason) == ([hosted.words.decode(tokens)], "length")
    count, usage = len(hosted.words.encode(prompt).ids), answer.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (count, 12, count + 12)
    assert (
        complete(api, prompt, max_tokens=12, **standard, extra_body=extensions).choices[0].text
        == said(answer)[0]
    )


async def test_the_defaults_are_openais(hosted, api):
    tokens = await tokens_from_the_tee(hosted, SECRET, 16, temperature=1, seed=2)
    assert complete(api, seed=2).choices[0].text == hosted.words.decode(tokens)
    unlimited = chat(api, **STUCK)
    assert (unlimited.usage.total_tokens, unlimited.choices[0].finish_reason) == (CONTEXT, "length")


async def test_an_end_token_is_counted_and_not_shown(hosted, api):
    *tokens, last = await tokens_from_the_tee(hosted, SECRET, 390, temperature=100, seed=1)
    assert last == hosted.words.token_to_id(END)
    answer = complete(api, **WILD | {"max_tokens": 10**30})
    assert (answer.choices[0].text, answer.choices[0].finish_reason) == (hosted.words.decode(tokens), "stop")
    assert answer.usage.completion_tokens == len(tokens) + 1


def test_a_stream_has_the_same_choices_and_usage(api):
    whole = chat(api, n=5, **WILD)
    assert len(set(said(whole))) == 5 and said(whole)[:1] == said(chat(api, **WILD))
    assert whole.usage.prompt_tokens == chat(api, max_tokens=1).usage.prompt_tokens
    with api.chat.completions.stream(
        model="any", messages=HELLO, n=5, **WILD, stream_options={"include_usage": True}
    ) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        joined = stream.current_completion_snapshot
    assert said(joined) == said(whole) and {each.message.role for each in joined.choices} == {"assistant"}
    assert [each.finish_reason for each in joined.choices] == [each.finish_reason for each in whole.choices]
    assert not chunks[-1].choices and chunks[-1].usage.total_tokens == whole.usage.total_tokens
    assert {(each.id, each.system_fingerprint) for each in chunks} == {(joined.id, whole.system_fingerprint)}
    raw = send(api, body=json.dumps({"messages": HELLO, "stream": True, "max_tokens": 1}))
    assert raw.headers.get_content_type() == "text/event-stream" and "usage" not in raw.text
    assert raw.text.endswith('"finish_reason":"length"}]}\n\ndata: [DONE]\n\n')


def test_prompts_may_be_texts_or_tokens_and_many(hosted, api):
    texts = ["one", "and two"]
    tokens = [hosted.words.encode(text).ids for text in texts]
    apart = [choice.text for text in texts for choice in complete(api, text, n=2, **WILD).choices]
    for prompts in (texts, tokens):
        together = complete(api, prompts, n=2, **WILD)
        assert [(choice.index, choice.text) for choice in together.choices] == list(enumerate(apart))
        assert together.usage.prompt_tokens == 10
    assert "".join(each.choices[0].text for each in complete(api, tokens[0], stream=True, **WILD)) == apart[0]


async def test_a_stop_string_ends_the_text_and_the_count(hosted, api):
    tokens = await tokens_from_the_tee(hosted, SECRET, 30, temperature=100, seed=1)
    whole = hosted.words.decode(tokens)
    stop = next(whole[at : at + 2] for at in range(3, 28) if "\ufffd" not in whole[at : at + 2])
    count = next(count for count in range(30) if stop in hosted.words.decode(tokens[:count]))
    answer = complete(api, stop=["never", stop], **WILD)
    assert (answer.choices[0].text, answer.choices[0].finish_reason) == (whole.partition(stop)[0], "stop")
    assert answer.usage.completion_tokens == count
    pieces = [chunk.choices[0].text for chunk in complete(api, stop=stop, stream=True, **WILD)]
    assert "".join(pieces) == answer.choices[0].text


def test_only_requests_with_one_cache_key_share_a_cache(api):
    keys = [{"user": "ann"}, {"user": "ann"}, {"user": "ben"}, {"user": "cat", "prompt_cache_key": "ben"}]
    usages = [complete(api, max_tokens=1, extra_body=key).usage for key in keys]
    assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [0, 8, 0, 8]


def test_values_that_ask_for_nothing_change_nothing(api):
    neutral = {"tools": [], "tool_choice": "auto", "logprobs": False, "top_logprobs": 0, "logit_bias": {}}
    neutral |= {"response_format": {"type": "text"}, "stop": [""], "n": None, "top_k": -1, "keep_alive": None}
    neutral |= {"store": False, "metadata": {"a": "b"}, "stream_options": {"include_usage": None}}
    assert said(chat(api, **WILD, extra_body=neutral)) == said(chat(api, **WILD))
    echoed = chat(api, max_tokens=1).choices[0].message
    assert said(chat(api, messages=[*HELLO, echoed, echoed.model_dump(), *HELLO], max_tokens=1))


@pytest.mark.parametrize(
    ("ask", "fields", "param"),
    [
        (chat, {"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        (chat, {"tool_choice": "required"}, "tool_choice"),
        (chat, {"response_format": {"type": "json_object"}}, "response_format"),
        (chat, {"logprobs": True}, "logprobs"),
        (chat, {"logit_bias": {"1": 5}}, "logit_bias"),
        (chat, {"add_generation_prompt": False}, "add_generation_prompt"),
        (chat, {"temperature": -1}, "temperature"),
        (chat, {"top_p": "high"}, "top_p"),
        (chat, {"seed": 1 << 64}, "seed"),
        (chat, {"max_tokens": 0}, "max_tokens"),
        (chat, {"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens"),
        (chat, {"n": bodies.MAX_CHOICES + 1}, "n"),
        (chat, {"stop": ["a"] * (bodies.MAX_STOPS + 1)}, "stop"),
        (chat, {"stop": "a" * (bodies.MAX_STOP_LENGTH + 1)}, "stop"),
        (chat, {"messages": []}, "messages"),
        (chat, {"messages": None}, "messages"),
        (chat, {"messages": [{"role": "tool", "content": "4"}]}, "messages[0].role"),
        (chat, {"messages": [*HELLO, {"role": "user"}]}, "messages[1].content"),
        (chat, {"messages": [HELLO[0] | {"name": "Ann"}]}, "messages[0].name"),
        (
            chat,
            {"messages": [HELLO[0] | {"content": [{"type": "image_url"}]}]},
            "messages[0].content[0].type",
        ),
        (complete, {"logprobs": 0}, "logprobs"),
        (complete, {"echo": True}, "echo"),
        (complete, {"suffix": "end"}, "suffix"),
        (complete, {"best_of": 2}, "best_of"),
        *(
            (complete, {"prompt": bad}, "prompt")
            for bad in ("", [], [[]], [1, "a"], [-1], [257], ["a"] * 129)
        ),
        (complete, {"prompt": [1, messages.FILLER_TOKEN]}, "prompt"),
    ],
)
def test_what_is_not_implemented_or_not_valid_is_refused_by_name(api, ask, fields, param):
    with pytest.raises(openai.BadRequestError) as refused:
        ask(api, extra_body=fields)
    assert (refused.value.param, refused.value.type) == (param, "invalid_request_error")


def test_a_prompt_must_leave_room_for_an_answer(api):
    assert complete(api, [1] * (CONTEXT - 1)).usage.completion_tokens == 1
    for prompt in ([1] * CONTEXT, "x" * CONTEXT, "x" * 1000 * CONTEXT):
        with pytest.raises(openai.BadRequestError) as refused:
            complete(api, prompt, stream=True)
        assert refused.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError, match="gives no embeddings"):
        api.embeddings.create(model="any", input="text")


def test_bad_http_gets_errors_in_openais_shape(api):
    assert refusal(send(api, path="/v1/responses")) == (404, "unknown_url")
    wrong_method = send(api, "GET")
    assert (refusal(wrong_method), wrong_method.headers["Allow"]) == ((405, "method_not_allowed"), "POST")
    for body in (b"", b"[]", b'{"a": "\xff"}', b'{"a": "\\ud800"}', b'{"a": NaN}', b'{"a":' + b"[" * 100_000):
        assert refusal(send(api, body=body)) == (400, "invalid_json")
    large = b" " * (bodies.MAX_BODY_SIZE + 1)
    assert refusal(send(api, body=large)) == refusal(send(api, body=[large])) == (413, "request_too_large")
    with socket.create_connection((api.base_url.host, api.base_url.port)) as connection:
        connection.sendall(f"POST /v1/completions HTTP/1.1\r\n{SECRET}\r\n\r\n".encode())
        assert b" 400 " in connection.recv(100)


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"Origin": "https://site.example"}, (403, "origin_not_allowed")),
        ({"Origin": "null"}, (403, "origin_not_allowed")),
        ({"Sec-Fetch-Site": "cross-site"}, (403, "origin_not_allowed")),
        ({"Sec-Fetch-Site": "same-site"}, (403, "origin_not_allowed")),
        ({"Host": "site.example:8472"}, (403, "host_not_allowed")),
        ({"Host": "127.0.0.1.site.example"}, (403, "host_not_allowed")),
        ({"Host": "[::1]:8472", "Content-Type": "text/plain"}, (415, "unsupported_media_type")),
        ({"Host": "localhost", "Content-Encoding": "gzip"}, (415, "unsupported_media_type")),
    ],
)
def test_other_sites_pages_are_shut_out(api, headers, expected):
    response = send(api, body=json.dumps({"messages": HELLO}), headers=JSON | headers)
    assert refusal(response) == expected and "Access-Control-Allow-Origin" not in response.headers


async def test_a_key_is_required_even_of_an_allowed_page(hosted):
    page = {"Origin": "http://localhost:3000"}
    async with own_proxy(hosted, access=Access("sesame", ["http://LOCALHOST:3000/"])) as api:
        for key in ("unused", "sesam", "sesame2"):
            with pytest.raises(openai.AuthenticationError):
                await api.with_options(api_key=key).models.list(extra_headers=page)
        keyed = api.with_options(api_key="sesame")
        stream = await chat(keyed, max_tokens=1, stream=True, extra_headers=page | {"Host": "laptop"})
        assert stream.response.headers["Access-Control-Allow-Origin"] == page["Origin"]
        await stream.close()
        with pytest.raises(openai.PermissionDeniedError):
            await keyed.models.list(extra_headers={"Origin": "http://localhost:3001"})
        asking = page | {"Access-Control-Request-Headers": "authorization"}
        preflight = await asyncio.to_thread(send, api, "OPTIONS", headers=asking)
        assert (preflight.status, preflight.headers["Access-Control-Allow-Headers"]) == (204, "authorization")
    for key, origin in (("", "http://a"), ("two words", "http://a"), (None, "*"), (None, "null")):
        with pytest.raises(InputError):
            Access(key, [origin])


async def test_the_owners_terms_reach_the_client_as_errors_and_never_as_a_clean_end(hosted):
    world = hosted.world

    async def change(*names, **options):
        await world.release_async(hosted.url, hosted.sealed, world.terms("alice", "bob", *names, **options))

    async with own_proxy(hosted, "carol") as api:
        try:
            await change("carol", tokens=len(SECRET) + 5)
            cut = await complete(api, **STUCK)
            assert (cut.usage.completion_tokens, cut.choices[0].finish_reason) == (5, "length")
            with pytest.raises(openai.RateLimitError) as spent:
                await complete(api, stream=True)
            assert spent.value.code == "insufficient_quota"
            await change("carol")
            stream = await chat(api, **ENDLESS)
            await change()
            with pytest.raises(openai.APIError, match="has not admitted"):
                async for _ in stream:
                    pass
            with pytest.raises(openai.PermissionDeniedError):
                await complete(api)
        finally:
            await change("carol")
        assert (await complete(api)).choices


@pytest.fixture
def slow_link(monkeypatch):
    """Holds back each token from the TEE until the test lets it pass, and notes cancels and stops."""
    link = SimpleNamespace(passes=asyncio.Semaphore(0), delivered=0, cancelled_at=None, is_stopping=False)
    receive, send, stop, held = TeeLink.receive, TeeLink.send, Answer.stop, []

    async def receive_slowly(self):
        if not held:
            if not isinstance(message := await receive(self), messages.Tokens):
                return message
            data = message.tokens
            held.extend(messages.Tokens(message.number, data[at : at + 4]) for at in range(0, len(data), 4))
        await link.passes.acquire()
        await asyncio.sleep(0.001)  # so that the proxy has dealt with the last one
        link.delivered += 1
        return held.pop(0)

    def noting_send(self, message):
        if isinstance(message, messages.Cancel):
            link.cancelled_at = link.delivered
        return send(self, message)

    def noting_stop(self):
        link.is_stopping = True
        return stop(self)

    monkeypatch.setattr(TeeLink, "receive", receive_slowly)
    monkeypatch.setattr(TeeLink, "send", noting_send)
    monkeypatch.setattr(Answer, "stop", noting_stop)
    link.allow = lambda count: [link.passes.release() for _ in range(count)]
    return link


@pytest.mark.parametrize("stream", [False, True])
async def test_a_hang_up_cancels_the_request(hosted, slow_link, stream):
    async with own_proxy(hosted) as api:
        slow_link.allow(3)
        asking = asyncio.create_task(complete(api, **STUCK, stream=stream))
        await until(lambda: slow_link.delivered == 3)
        if stream:
            await (await asking).close()
        asking.cancel()
        await until(lambda: slow_link.cancelled_at == 3)


async def test_with_padding_the_host_cannot_tell_where_a_client_hung_up(hosted, slow_link):
    async with own_proxy(hosted, pad=16) as api:
        slow_link.allow(3)
        await (await complete(api, **STUCK, max_tokens=99, stream=True)).close()
        await until(lambda: slow_link.is_stopping)
        slow_link.allow(CONTEXT)
        await until(lambda: slow_link.cancelled_at)
        assert slow_link.cancelled_at == 16


async def test_with_padding_a_response_ends_only_with_the_tees_answer(hosted, api, slow_link):
    plain = complete(api, **WILD).choices[0].text
    stop = next(letter for letter in plain if letter.isascii())
    async with own_proxy(hosted, pad=16) as padded:
        slow_link.allow(CONTEXT)
        answer = await complete(padded, stop=stop, **WILD)
        assert slow_link.cancelled_at == 16 and slow_link.delivered in (16, 32)
        assert answer.choices[0].text == plain.partition(stop)[0]
        assert answer.usage.total_tokens == complete(api, stop=stop, **WILD).usage.total_tokens


async def test_requests_beyond_the_limit_are_told_to_retry(hosted, slow_link, monkeypatch):
    monkeypatch.setattr(server, "MAX_REQUESTS", 1)
    async with own_proxy(hosted) as api:
        slow_link.allow(1)
        async with await complete(api, **STUCK, stream=True):
            with pytest.raises(openai.RateLimitError) as refused:
                await complete(api)
    assert refused.value.response.headers["Retry-After"] == "1"


async def test_a_connection_that_sends_nothing_is_closed_and_a_request_is_not(hosted, slow_link, monkeypatch):
    monkeypatch.setattr(server, "_MAX_STRANGERS", 1)
    async with own_proxy(hosted) as api:
        slow_link.allow(1)
        stream = await complete(api, **STUCK, stream=True)
        address = api.base_url.host, api.base_url.port
        with socket.create_connection(address, WAIT_SECONDS) as first, socket.create_connection(address):
            assert not await asyncio.to_thread(first.recv, 1)
        slow_link.allow(CONTEXT)
        assert [chunk async for chunk in stream][-1].choices[0].finish_reason == "length"


async def test_it_waits_for_a_host_that_is_loading(monkeypatch, capsys):
    busy = HostBusy("the host is still loading the model; try again soon")
    monkeypatch.setattr(command, "_PAUSE_SECONDS", 0)
    assert await command._attest(AsyncMock(**{"connect.side_effect": [busy, busy, "attested"]})) == "attested"
    assert capsys.readouterr().err.count("still loading") == 1
    monkeypatch.setattr(command, "_BUSY_SECONDS", 0)
    with pytest.raises(HostBusy):
        await command._attest(AsyncMock(**{"connect.side_effect": busy}))


def test_it_does_not_listen_for_a_stranger_or_beyond_loopback_without_a_key(hosted):
    devices, words = hosted.world.devices, ("proxy", hosted.url, UNCONFINED, "--port", 0)
    assert "has not admitted" in devices["stranger"].refusal(3, *words)
    assert "--api-key-file" in devices["stranger"].refusal(2, *words, "--host", "0.0.0.0")


@pytest.mark.slow
def test_each_option_reaches_its_check(hosted):
    bob, words = hosted.world.devices["bob"], ("proxy", hosted.url, UNCONFINED, "--port", 0)
    assert "not carol" in bob.refusal(3, *words, "--owner", "carol")
    assert "the host serves model" in bob.refusal(3, *words, "--digest", "0" * 16)
    assert "--conversations 1" in bob.refusal(3, *words, "--alone")
    assert "--pad" in bob.refusal(2, *words, "--pad", 0)
    (bob.folder / "key").write_text("sesame\n")
    for options, env in ((("--api-key-file", "key"), {}), ((), {"GRT_API_KEY": "sesame"})):
        with listening(bob, *words, *options, **env) as (url, _):
            api = openai.OpenAI(base_url=f"{url}/v1", api_key="sesame")
            assert api.models.list().data and refusal(send(api)) == (401, "invalid_api_key")


@pytest.mark.slow
async def test_a_host_that_dies_restarts_and_changes_its_model(hosted):
    world = hosted.world

    async def failure(api):
        with pytest.raises(openai.InternalServerError) as failed:
            await complete(api, stream=True)
        return failed.value.status_code, failed.value.code

    async with contextlib.AsyncExitStack() as stack:
        url, process = stack.enter_context(listening(world.host, "host", hosted.sealed))
        port = ("--port", url.rpartition(":")[2])
        await world.release_async(url, hosted.sealed, world.terms("bob"))
        api = await stack.enter_async_context(own_proxy(hosted, url=url))
        before = await complete(api, **WILD)
        stream = await chat(api, **ENDLESS)
        children = descendants(process.pid)
        process.kill()
        with pytest.raises(openai.APIError, match="the host at"):
            async for _ in stream:
                pass
        assert await failure(api) == (502, "host_lost")
        wait_until(lambda: not any(map(is_running, children)))
        other = world.seal(f"hf:{hosted.model}", "--context", 64, name="other")
        with listening(world.host, "host", other, *port):
            assert await failure(api) == (503, "model_not_released")
            await world.release_async(url, other, world.terms("bob"))
            assert await failure(api) == (502, "host_changed")
        with listening(world.host, "host", hosted.sealed, *port):
            await world.release_async(url, hosted.sealed, world.terms("bob"))
            assert (await complete(api, **WILD)).choices == before.choices
