"""`grt chat` and the benchmark of a hosted model, which both play all the roles on one machine."""

import io
import os
import pty
import re
import select
import signal
import subprocess
from pathlib import Path

import openai
import pytest

from grt.bench import hosting, hosting_soak
from grt.cli import seal_model
from grt.cli.language_options import require_language_model
from grt.cli.terminal_chat import TerminalChat
from grt.errors import InputError
from grt.hosted.local.completions import Piece
from grt.recordings.model_source import SEALED_MAGIC
from support.adapters import adapter_like_smollm
from support.commands import GRT, WAIT_SECONDS, descendants, is_running, wait_until
from support.hosting import listening, tiny_chat_model
from support.service import is_asleep


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return f"hf:{tiny_chat_model(tmp_path_factory.mktemp('chat') / 'model')}"


def plain_answer(device, model, prompt, count):
    return device.report("generate", model, prompt, "--raw", "--max-new-tokens", count)["text"]


def start_chat(device, *words, **streams):
    (scratch := device.folder / "scratch").mkdir(exist_ok=True)
    environment = os.environ | {"GRT_HOME": str(device.home), "TMPDIR": str(scratch)}
    return subprocess.Popen([*GRT, "chat", *map(str, words)], env=environment, **streams)


@pytest.mark.slow
def test_it_remembers_turns_until_told_or_until_the_context_is_full_and_leaves_nothing(device, model):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    chat = start_chat(device, model, "--max-new-tokens", 3, "--context", 100, "--system", "S", **pipes)
    long = "x" * 60
    out, err = chat.communicate(f"one\n\ntwo\n/new\ntwo\n{long}\n{long * 2}\nunread\n".encode(), WAIT_SECONDS)
    assert not list((device.folder / "scratch").iterdir()) and not device.home.exists()
    first = plain_answer(device, model, history := "<system>S\n<user>one\n<assistant>", 3)
    prompts = [
        f"{history}{first}\n<user>two\n<assistant>",
        *(history.replace("one", it) for it in ("two", long)),
    ]
    assert out.decode() == "".join(
        f"{it}\n" for it in (first, *(plain_answer(device, model, it, 3) for it in prompts))
    )
    assert "the oldest turns were dropped: 1" in err.decode()
    assert chat.returncode == 2 and "context" in err.decode().splitlines()[-1]


@pytest.mark.slow
def test_it_answers_with_an_adapter_as_generate_does(device, model):
    options = (
        "--max-new-tokens",
        24,
        "--context",
        100,
        "--adapter",
        adapter_like_smollm(device.folder / "peft"),
    )
    chat = start_chat(device, model, *options, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    out, _ = chat.communicate(b"Why?\n", WAIT_SECONDS)
    adapted = device.report("generate", model, "Why?", *options)["text"]
    assert out.decode() == f"{adapted}\n" and adapted != plain_answer(
        device, model, "<user>Why?\n<assistant>", 24
    )


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["model.onnx"], "not a language model"),
        (["a.gguf", "--host", "::1"], "give --port too"),
        (["a.gguf", "--port", 0, "--host", "0.0.0.0"], "GRT_API_KEY"),
        (["a.gguf", "--port", 0, "--seed", 1], "each request has its own"),
        (["a.gguf"], "a.gguf"),
    ],
)
def test_bad_usage_and_a_roles_failure_are_one_line(device, words, cause):
    assert cause in device.refusal(2, "chat", *words)


def test_what_is_nearly_a_language_model_is_told_its_way(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("models").mkdir()
    Path("m.sealed").write_bytes(SEALED_MAGIC)
    require_language_model(model)
    for text, advice in (
        (model.removeprefix("hf:"), f"give {model}"),
        ("Qwen/Qwen2.5-0.5B", "give hf:Qwen/Qwen2.5-0.5B"),
        ("http://host:8471", "`grt proxy http://host:8471`"),
        ("m.sealed", "`grt host`"),
        ("models/mistyped", "not a language model"),
        ("mistyped/model.onnx", "not a language model"),
    ):
        with pytest.raises(InputError, match=re.escape(advice)):
            require_language_model(text)
    with pytest.raises(InputError, match="give hf:Qwen"):
        seal_model.model("Qwen/Qwen2.5-0.5B", Path("out.sealed"))


@pytest.mark.slow
def test_with_a_port_it_serves_openais_client_and_its_roles_die_with_it(device, model):
    with listening(device, "chat", model, TMPDIR=str(device.folder)) as (url, chat):
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)
        answer = client.completions.create(model="any", prompt="the", max_tokens=5, temperature=0)
        assert answer.choices[0].text == plain_answer(device, model, "the", 5)
        roles = list(descendants(chat.pid))
        assert len(roles) >= 3
        chat.kill()
        wait_until(lambda: not any(map(is_running, roles)))


@pytest.mark.slow
def test_in_a_terminal_an_error_does_not_end_the_chat(device, model):
    ours, theirs = pty.openpty()
    chat = start_chat(
        device, model, "--context", 50, "--max-new-tokens", 2, stdin=theirs, stdout=theirs, stderr=theirs
    )
    os.close(theirs)

    def read_until(text):
        shown = b""
        while text not in shown:
            assert select.select([ours], [], [], WAIT_SECONDS)[0], shown
            shown += os.read(ours, 1)

    read_until(b"> ")
    os.write(ours, b"y" * 60 + b"\n")
    read_until(b"context")
    read_until(b"> ")
    os.write(ours, b"/help\n")
    read_until(b"starts again")
    read_until(b"> ")
    os.write(ours, b"half")
    read_until(b"half")
    wait_until(lambda: is_asleep(chat.pid))  # Python's readline sees a signal only while it waits for a key.
    chat.send_signal(signal.SIGINT)
    read_until(b"> ")
    os.write(ours, b"hi\n")
    read_until(b"cut short")
    read_until(b"> ")
    wait_until(lambda: is_asleep(chat.pid))
    chat.send_signal(signal.SIGHUP)
    chat.wait(WAIT_SECONDS)
    os.close(ours)
    assert not list((device.folder / "scratch").iterdir())


@pytest.mark.slow
def test_the_benchmark_kills_clients_and_the_host_and_gets_no_wrong_answer(model, monkeypatch):
    monkeypatch.setattr(hosting, "TOGETHER", 2)
    monkeypatch.setattr(hosting, "WEIGHTS", {"8 bits": hosting.WEIGHTS["8 bits"]})
    monkeypatch.setattr(hosting, "_FIRST_TURN_LINES", 5)
    (results,), soak = hosting.measure(model, 1, 4, 200, lambda _: None)
    assert results.same_text and results.one_user_ratio > 0 and results.second_turn_seconds > 0
    assert (soak.answers, soak.wrong, soak.hosts_killed, soak.proxies_killed) == (200, 0, 1, 3)
    assert soak.hang_ups and min(soak.memory_bytes) > 0
    assert "| Wrong or crossed answers | 0 |" in [*hosting.tables([results], soak)][1].markdown()


def test_a_line_that_is_not_utf_8_is_named(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"\xef\xbb\xbf/new\r\ncaf\xe9\n"), "utf-8"))
    with pytest.raises(InputError, match=r"'caf.*not UTF-8"):
        TerminalChat("", "", {}, None, 100).run()


def test_the_soak_counts_an_answer_that_is_another_users(monkeypatch):
    def answer(url, request):
        yield Piece(crossed.get(url, url), None, None)

    crossed = {}
    monkeypatch.setattr(hosting_soak, "stream_chat", answer)
    clients = hosting_soak._Clients({name: hosting.Listening(name, None) for name in "ab"}, 0)
    crossed["a"] = "b"
    assert clients._ask("b", 0, hang_up=False) and clients.results.wrong == 0
    assert clients._ask("a", 0, hang_up=False) and not clients._ask("a", 0, hang_up=True)
    assert clients.results.wrong == 2
