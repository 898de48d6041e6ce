"""The process that a tokeniser keeps for its chat template."""

import contextlib
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import grt
from grt.cli.language_options import encode_prompt
from grt.language.chat_template import ChatTemplate, UnusableTemplate
from grt.language.tokeniser import Tokeniser
from support.commands import wait_until
from support.sealed import tiny_checkpoint

TEMPLATE = """{% set text = messages[0].content %}
{% if text == 'refuse' %}{{ raise_exception('Roles must\\x1b alternate') }}{% endif %}
{% if text == 'fail' %}{{ 1 / 0 }}{% endif %}
{% for n in range(99999 * (text == 'spin')) %}{% for m in range(99999) %}{% endfor %}{% endfor %}
<{{ text }}>"""


def render(template, text):
    return template.render([{"role": "user", "content": text}])


def group_of(template):
    return template._renderer._process.pid


def members(group):
    """Returns the live processes of a group."""
    found = []
    for status in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, _, its_group, *_ = status.read_text().rpartition(")")[2].split()
            if int(its_group) == group and state != "Z":
                found.append(int(status.parent.name))
    return found


def test_threads_share_one_renderer_and_each_gets_its_own_text():
    template, texts = ChatTemplate(TEMPLATE, {}), [f"{n}é" * (1 + n % 3 * 30_000) for n in range(24)]
    render(template, "")
    group = group_of(template)
    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(lambda text: render(template, text), texts)) == [
            f"<{text}>" for text in texts
        ]
    assert group_of(template) == group


def test_no_process_serves_two_calls_or_outlives_the_template():
    template = ChatTemplate(TEMPLATE, {})
    render(template, "a")
    group = group_of(template)
    for text in "bc":
        forks = set(members(group)) - {group}  # Any of these has had a request, or will have the next.
        assert render(template, text) == f"<{text}>"
        wait_until(lambda: set(members(group)) - {group} - forks)  # noqa: B023
        assert not forks & set(members(group))
    del template
    wait_until(lambda: not members(group))


def test_each_failure_costs_only_its_own_call(monkeypatch):
    monkeypatch.setattr("grt.language.chat_template.MAX_CPU_SECONDS", 1)
    template = ChatTemplate(TEMPLATE, {})
    with pytest.raises(grt.InputError, match=r"refuses these messages \(Roles must alternate\)") as refusal:
        render(template, "refuse")
    assert not isinstance(refusal.value, UnusableTemplate)
    for text, cause in (("fail", "division by zero"), ("spin", "CPU time")):
        with pytest.raises(UnusableTemplate, match=cause):
            render(template, text)
        assert render(template, "a") == "<a>"
    os.killpg(group := group_of(template), signal.SIGKILL)
    wait_until(lambda: not members(group))
    assert render(template, "b") == "<b>"


def test_a_renderer_that_stalls_is_replaced(monkeypatch):
    template = ChatTemplate(TEMPLATE, {})
    render(template, "a")
    os.killpg(group := group_of(template), signal.SIGSTOP)
    with monkeypatch.context() as patch, pytest.raises(UnusableTemplate, match="did not finish"):
        patch.setattr("grt.language.chat_template._MAX_WAIT_SECONDS", 0.05)
        render(template, "b")
    assert render(template, "c") == "<c>"
    wait_until(lambda: not members(group))


def test_the_renderer_ends_when_its_owner_is_killed():
    program = """import os
from grt.language.chat_template import ChatTemplate
template = ChatTemplate("T", {})
template.render([])
print(template._renderer._process.pid, flush=True)
os.kill(os.getpid(), 9)"""
    group = int(subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60).stdout)
    wait_until(lambda: not members(group))


def test_only_a_command_advises_raw(tmp_path):
    folder = tiny_checkpoint(tmp_path / "model", "gpt2")
    (folder / "chat_template.jinja").write_bytes(b"\xff")
    tokeniser = Tokeniser(str(folder))
    with pytest.raises(grt.InputError, match=r"not UTF-8.*give --raw"):
        encode_prompt(tokeniser, "7", raw=False)
    with pytest.raises(grt.InputError, match=r"not UTF-8\); send a plain prompt"):
        Tokeniser.unpack(tokeniser.pack()).encode("7")
    assert encode_prompt(tokeniser, "7", raw=True) == [7]
