"""Users' conversations with a hosted language model, through a real host and TEE."""

import asyncio

import pytest

from grt.errors import LinkError
from grt.language.tokeniser import Tokeniser
from grt.sealed import Sampling
from support.hosting import Parties, listening, tiny_chat_model


@pytest.fixture(scope="module")
def hosted(tmp_path_factory):
    world = Parties(tmp_path_factory.mktemp("hosted"))
    model = tiny_chat_model(world.folder / "model")
    sealed = world.seal(f"hf:{model}", "--hide-architecture", "--context", 400, "--conversations", 3)
    with listening(world.host, "host", sealed) as (url, _):
        world.release(url, sealed, "alice", "bob")
        yield world, url, model


async def ask(client, prompt, count=8, sampling=None, **options):
    async with client.generate(prompt, count, sampling or Sampling(), **options) as answer:
        return [token async for tokens in answer for token in tokens], answer


async def test_an_answer_is_that_of_grt_generate_alone_or_among_others(hosted):
    world, url, model = hosted
    options = ("--raw", "--max-new-tokens", 20, "--temperature", 1.5, "--seed", 3, "--frequency-penalty", 1)
    plain = world.host.report("generate", f"hf:{model}", "the path", *options)
    assert plain["prompt_tokens"] == Tokeniser(str(model)).encode("the path", chat=False)
    sampling = Sampling(temperature=1.5, seed=3, frequency_penalty=1)
    alice, bob = world.client(url, "alice"), world.client(url, "bob")
    assert (await ask(alice, plain["prompt_tokens"], 20, sampling))[0] == plain["tokens"]
    others = [ask(bob, [n + 1] * (90 * n + 1), 30) for n in range(4)]
    (among_others, _), *_ = await asyncio.gather(ask(alice, plain["prompt_tokens"], 20, sampling), *others)
    assert among_others == plain["tokens"]
    await asyncio.gather(alice.close(), bob.close())


async def test_a_next_turn_reuses_the_cache_which_nobody_else_can_hit(hosted):
    world, url, _ = hosted
    alice, bob, prompt = world.client(url, "alice"), world.client(url, "bob"), list(range(1, 50))
    tokens, first = await ask(alice, prompt)
    history = [*prompt, *tokens, 7, 7]
    again, second = await ask(alice, history)
    bobs, others = await ask(bob, history)
    _, apart = await ask(alice, history, cache_key="another")
    assert [each.cached_tokens for each in (first, second, others, apart)] == [0, len(prompt) + 7, 0, 0]
    assert again == bobs
    branched, copied = await ask(alice, [*prompt[:20], 99])
    assert copied.cached_tokens == 20 and branched == (await ask(bob, [*prompt[:20], 99], cache_key="new"))[0]
    await asyncio.gather(alice.close(), bob.close())


async def test_requests_that_wait_for_one_attempt_to_connect_share_its_failure(hosted):
    attempts = []
    server = await asyncio.start_server(
        lambda _, writer: (attempts.append(1), writer.close()), "127.0.0.1", 0
    )
    async with server:
        client = hosted[0].client(f"127.0.0.1:{server.sockets[0].getsockname()[1]}", "alice")
        failures = await asyncio.gather(*(client.connect() for _ in range(9)), return_exceptions=True)
        assert all(isinstance(each, LinkError) for each in failures)
        together = len(attempts)
        with pytest.raises(LinkError):
            await client.connect()
        assert len(attempts) == 2 * together


@pytest.mark.slow
def test_a_wrong_address_or_a_file_that_is_cut_short_is_refused_at_once(hosted, served):
    world, url, _ = hosted
    alice = world.devices["alice"]
    assert "is not a host" in alice.refusal(4, "proxy", served[1].replace("ws:", "http:"), "--port", 0)
    assert "leave /v1 out" in alice.refusal(4, "proxy", f"{url}/v1", "--port", 0)
    assert "not a recorder" in alice.refusal(
        4, "record", "zoo:mnist", "-o", "r", "--server", url[len("http://") :]
    )
    (cut := world.folder / "cut").write_bytes((world.folder / "model.sealed").read_bytes()[:-100])
    assert "cut short" in world.host.refusal(3, "host", cut, "--port", 0)
