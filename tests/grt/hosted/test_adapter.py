"""Two owners, a host and a user of an adapted model, each with its own commands."""

import os
import signal
from types import SimpleNamespace

import openai
import pytest

from grt.sealed.model_file import HostedFile
from support.adapters import adapter_like_smollm
from support.commands import WAIT_SECONDS, wait_until
from support.host_operator import hosting
from support.hosting import UNCONFINED, Parties, listening, tiny_chat_model

QUESTION, TOKENS = "Why is the sky blue?", 24

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    world = Parties(tmp_path_factory.mktemp("adapter"), ("tuner", "alice"))
    model = f"hf:{tiny_chat_model(world.folder / 'model')}"
    peft = adapter_like_smollm(world.folder / "peft")
    card, adapter = world.folder / "base.card", world.folder / "adapter.sealed"
    room = "--adapter-rank", 4, "--hide-architecture", "--card", card
    base = world.seal(model, "--context", 100, "--conversations", 2, *room)
    facts = world.devices["tuner"].report(
        "seal", "adapter", peft, "--model", base, "--card", card, "-o", adapter
    )
    return SimpleNamespace(world=world, model=model, peft=peft, base=base, adapter=adapter, facts=facts)


def test_a_user_gets_the_adapted_answer_once_both_owners_have_released(files):
    world, digest = files.world, files.facts["adapter"]
    owner, tuner, alice = (world.devices[name] for name in ("owner", "tuner", "alice"))
    generate = "generate", files.model, QUESTION, "--max-new-tokens", TOKENS, "--context", 100
    plain, adapted = (world.host.report(*generate, *more)["text"] for more in ((), ("--adapter", files.peft)))
    with hosting(world.host, files.base, adapter=files.adapter) as host:
        terms = host.url, UNCONFINED, "--admit", "alice"
        said = owner.run("release", *terms, "--model", files.base, "--adapter-owner", "tuner")
        assert f"only with tuner's adapter {digest[:16]}" in said and "PROBE THE WEIGHTS" in said
        assert "serves nobody until the adapter's owner releases too" in said
        assert host.get("/readyz") == (503, "pending\n") and host.status()["adapter"] == digest
        assert "does not hold the adapter's key" in alice.refusal(3, "proxy", host.url, UNCONFINED)
        said = tuner.run("release", *terms, "--model", files.adapter, "--requests", 1)
        assert "REVEAL THE ADAPTER" in said and f"adapter {digest[:16]} is ready" in said
        wanted = UNCONFINED, "--owner", "owner", "--adapter-owner", "tuner", "--adapter-digest", digest[:16]
        with (
            listening(alice, "proxy", host.url, *wanted) as (url, _),
            openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as api,
        ):
            request = {"messages": [{"role": "user", "content": QUESTION}], "max_tokens": TOKENS}
            answer = api.chat.completions.create(model="any", temperature=0, **request)
            assert answer.choices[0].message.content == adapted != plain
            assert answer.model == f"owner-{files.facts['model'][:16]}+tuner-{digest[:16]}"
            with pytest.raises(openai.RateLimitError, match="ask the adapter's owner"):
                api.chat.completions.create(model="any", **request)
        assert f"adapter {digest}, signed by its owner, tuner" in (alice.folder / "proxy.log").read_text()
        tuner.run("release", host.url, "--model", files.adapter, "--withdraw")
        status = owner.report("release", host.url, UNCONFINED, "--model", files.base, "--status")
        assert (status["phase"], status["used"]["alice"]["requests"]) == ("pending", 1)


def test_both_owners_watches_bring_it_back_after_a_restart(files):
    world = files.world
    with hosting(world.host, files.base, adapter=files.adapter) as host:
        watch = "release", host.url, UNCONFINED, "--admit", "alice", "--watch", 1, "--model"
        watches = [
            world.devices["tuner"].start(*watch, files.adapter),
            world.devices["owner"].start(*watch, files.base, "--adapter-owner", "tuner"),
        ]
        try:
            for each in watches:
                assert any("watching;" in line for line in each.stderr)
            wait_until(lambda: host.status()["phase"] == "ready")
            os.kill(host.tee_pid(), signal.SIGKILL)
            assert [each.wait(WAIT_SECONDS) for each in watches] == [0, 0]
        finally:
            for each in watches:
                each.kill()
                each.communicate()
        assert host.metric("grt_host_tees_lost_total") == 1
        wait_until(lambda: host.status()["phase"] == "ready")


def test_files_that_do_not_go_together_are_refused_at_once(files):
    world, tuner = files.world, files.world.devices["tuner"]
    small = world.seal(files.model, "--context", 100, "--adapter-rank", 1, name="small")
    assert "room for 1" in tuner.refusal(2, "seal", "adapter", files.peft, "--model", small, "-o", "out")
    (cut := world.folder / "cut").write_bytes(files.adapter.read_bytes()[:-1])
    for code, cause, model, adapter in (
        (2, "have it sealed again for this one", small, files.adapter),
        (2, "is not a sealed adapter", files.base, files.base),
        (3, "cut short", files.base, cut),
    ):
        assert cause in world.host.refusal(code, "host", model, "--adapter", adapter, "--port", 0)


def test_the_modules_with_room_are_listed_as_those_of_lora_are(files):
    room = "--adapter-rank", 4, "--adapter-module", "q_proj, v_proj", "--adapter-module", "up_proj"
    sealed = files.world.seal(files.model, "--context", 100, *room, name="narrow")
    names = {name.rpartition(".")[2] for name, _, _ in HostedFile(sealed).card.batching.adapter.modules}
    assert names == {"q_proj", "v_proj", "up_proj"}
