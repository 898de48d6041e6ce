"""Mistakes at the host that must not cost a job its approvals, and what a receiver is told of an ending."""

import io
import json
import os
import pty
import subprocess
import threading

import numpy as np
import pytest
from onnx import helper

import grt
from grt.cli import job_run
from grt.cli.output import ProgressDisplay
from grt.files import draft_file
from grt.sealed import Job, Party, RequestRefused, describe, new_manifest
from grt.sealed.disk_space import results_size
from grt.sealed.manifests import parse_manifest
from grt.sealed.prompts import prompt_records
from grt_models import language
from support.commands import GRT, Device
from support.disks import on_small_disk, with_file_limit
from support.networks import graph_model
from support.sealed import INPUT, World, opened, spare_room, tally, tiny_checkpoint, waiting


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    world = World(tmp_path_factory.mktemp("world"))
    with world.recorder:
        yield world


@pytest.fixture
def host(world, tmp_path):
    host = Device(tmp_path)
    host.home = world.host.folder
    return host


def command(world, host, manifest, records=1):
    """Seals the next request, and returns `job run` for it, less Bob's output."""
    for name, data in {"job.json": manifest, **world.requests(manifest, [INPUT] * records)}.items():
        (host.folder / name).write_bytes(data)
    files = ("--model", world.folder / "model.sealed", "--request=alice=alice", "--request=bob=bob")
    return ("job", "run", "job.json", *files, "--keep", "-o", "alice=hers")


def test_a_refused_request_neither_ends_the_job_nor_counts_nor_lowers_the_bar(world):
    manifest = world.manifest(max_requests=2)
    first, second, third = (world.requests(manifest) for _ in range(3))
    with world.approved(manifest) as job:
        world.run(job, second)
        for stale in (second, first, second, third | {"bob": first["bob"]}):
            with pytest.raises(RequestRefused):
                world.run(job, stale)
        (record,) = opened(world.bob, manifest, world.run(job, third)["bob"], number=3)
        assert record["total"].tolist() == (INPUT + 10).tolist()
        with pytest.raises(grt.TrustError, match="allows 2 requests"):
            world.run(job, world.requests(manifest))


def test_repeating_the_command_keeps_the_job_and_the_results(world, host):
    with waiting(world, manifest := world.manifest()):
        host.run(*(run := command(world, host, manifest)), "-o", "bob=his")
        before = (host.folder / "his").read_bytes()
        assert "request 1 comes after 1" in (said := host.refusal(3, *run, "-o", "bob=his"))
        assert "still waiting" in said and (host.folder / "his").read_bytes() == before
        host.run(*command(world, host, manifest), "-o", "bob=his")
    assert opened(world.bob, manifest, (host.folder / "his").read_bytes(), number=2)


@pytest.mark.parametrize("lack", ["disk", "limit", "device"])
def test_results_with_no_room_spend_neither_the_approvals_nor_the_request(world, host, lack):
    with waiting(world, manifest := world.manifest(max_requests=1)):
        run = command(world, host, manifest, records=200)
        if lack == "disk":
            done, cause = on_small_disk(host, 4, *GRT, *run, "-o", "bob=small/his"), "small/his: no space"
        elif lack == "limit":
            done, cause = with_file_limit(host, 9000, *GRT, *run, "-o", "bob=his"), "`ulimit -f`"
        else:
            done, cause = host.attempt(*run, "-o", "bob=/dev/full"), "/dev/full: no space"
        assert done.returncode == 2 and cause in done.stderr and not (host.folder / "hers").exists()
        host.run(*run, "-o", "bob=his")
    his = (host.folder / "his").read_bytes()
    assert len(opened(world.bob, manifest, his, number=1)) == 200
    assert len(his) + spare_room(world.bob, manifest, his) == results_size(
        parse_manifest(manifest), "bob", {"bob": (host.folder / "bob").stat().st_size}
    )


def test_a_reader_that_leaves_costs_neither_the_job_nor_the_other_receivers_results(world, host):
    os.mkfifo(pipe := host.folder / "pipe")
    with waiting(world, manifest := world.manifest()):
        threading.Thread(target=lambda: pipe.open("rb").close(), daemon=True).start()
        done = host.attempt(*command(world, host, manifest, records=2000), "-o", "bob=pipe")
        assert done.returncode == 2 and "pipe: broken pipe" in done.stderr and "still waiting" in done.stderr
        assert len(opened(world.alice, manifest, (host.folder / "hers").read_bytes())) == 2000
        host.run(*command(world, host, manifest), "-o", "bob=his")


def test_progress_is_silent_from_the_first_streamed_result_on(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr("grt.cli.output._QUIET_SECONDS", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)

    def steps():
        yield {}
        yield {"user": b"a token"}
        capfd.readouterr()
        yield {"user": b"another"}

    with draft_file(tmp_path / "results") as draft, ProgressDisplay() as progress:
        assert job_run._deliver(steps(), {"user": draft}, progress, streaming=True) == 2
    assert capfd.readouterr().err == ""


def test_a_host_that_streams_writes_nothing_on_the_terminal_after_the_results(world, host):
    terminal, screen = pty.openpty()
    read, write = os.pipe()
    with waiting(world, manifest := world.manifest()), os.fdopen(read, "rb") as results:
        words = [*GRT, *command(world, host, manifest), "-o", f"bob=/dev/fd/{write}"]
        options = {"cwd": host.folder, "env": os.environ | {"GRT_HOME": str(host.home)}, "pass_fds": [write]}
        subprocess.run(words, stdout=screen, stderr=subprocess.DEVNULL, check=True, **options)
        os.close(write)
        assert opened(world.bob, manifest, results.read())
    os.write(screen, b".")
    assert os.read(terminal, 100) == b"."
    os.close(terminal)
    os.close(screen)


def countdown():
    """Gives `n` tokens, and then ends for the reason that `why` numbers."""
    nodes = [
        helper.make_node("Identity", ["n"], ["first"]),
        helper.make_node("Identity", ["why"], ["kept"]),
        helper.make_node("Identity", ["left"], ["token"]),
        helper.make_node("Sub", ["left", "one"], ["next"]),
        helper.make_node("Less", ["next", "one"], ["over"]),
        helper.make_node("Where", ["over", "reason", "zero"], ["done"]),
    ]
    feeds = {name: np.zeros(1, np.int64) for name in ("n", "why", "left", "reason")}
    constants = {"one": np.ones(1, np.int64), "zero": np.zeros(1, np.int64)}
    model = graph_model(nodes, feeds, ("first", "kept", "token", "next", "done"), constants)
    repeating = {"outputs": ["token"], "state": {"next": "left"}, "until": "done"}
    stages = [
        {"inputs": ["n", "why"], "state": {"first": "left", "kept": "reason"}},
        repeating | {"endings": ["stop", "length", "context"]},
    ]
    helper.set_model_props(model, {"grt.stages": json.dumps(stages)})
    return model


def test_the_receiver_and_not_the_host_learns_why_an_answer_ended(world, host):
    model, recording = world.seal(countdown(), "countdown")
    manifest = new_manifest(model, recording, [world.bob.public], allow_unconfined=True, home=world.host)
    assert "every receiver learns why it ended: stop, length, context" in describe(manifest)
    parties, sealed = (world.owner, world.bob), {}
    with Job.attest(
        manifest, recording, [party.challenge(manifest) for party in parties], home=world.host
    ) as job:
        for party in parties:
            job.add(party.approve(manifest, job.attestation, recording))
        for why, reason in {1: "stop", 2: "length", 3: "context", 4: None, -1: None}.items():
            request = world.request(manifest, world.bob, [{"n": [3], "why": [why]}])
            sealed[reason] = world.run(job, {"bob": request}, model)["bob"]
            results = world.bob.open(manifest, io.BytesIO(sealed[reason]))
            assert [record["token"].item() for record in results] == [3, 2, 1]
            assert results.finish_reason == reason
    assert len(set(map(len, sealed.values()))) == 1

    host.home, words = world.folder / "bob", tiny_checkpoint(host.folder / "words", "gpt2")
    (host.folder / "job.json").write_bytes(manifest)
    for reason, advice in (("length", "--max-new-tokens"), ("context", "--context")):
        (host.folder / "results").write_bytes(sealed[reason])
        done = host.attempt("job", "open", "job.json", "results", "--tokenizer", words)
        assert done.stdout == "3 2 1\n" and "WAS CUT" in done.stderr and advice in done.stderr


@pytest.mark.parametrize(
    ("end_tokens", "prompt_length", "new_tokens", "answer_length", "reason"),
    [
        (list(range(50)), 3, 5, 1, "stop"),
        (list(range(50)), 3, 1, 1, "stop"),
        ([], 3, 4, 4, "length"),
        ([], 3, 5, 5, "context"),
        ([], 6, 99, 2, "context"),
    ],
)
def test_a_language_model_says_why_its_answer_ended(
    world, tmp_path, end_tokens, prompt_length, new_tokens, answer_length, reason
):
    folder = tiny_checkpoint(tmp_path / "model", "gpt2", eos_token_id=end_tokens)
    model, recording = world.seal(language.build(folder, context=8), tmp_path.name)
    manifest = new_manifest(model, recording, [world.bob.public], allow_unconfined=True, home=world.host)
    parties = (world.owner, world.bob)
    with Job.attest(
        manifest, recording, [party.challenge(manifest) for party in parties], home=world.host
    ) as job:
        for party in parties:
            job.add(party.approve(manifest, job.attestation, recording))
        request = world.request(
            manifest, world.bob, prompt_records(manifest, [7] * prompt_length, new_tokens)
        )
        results = world.bob.open(manifest, io.BytesIO(world.run(job, {"bob": request}, model)["bob"]))
    assert (len(list(results)), results.finish_reason) == (answer_length, reason)


def test_no_refusal_of_a_name_shows_a_regular_expression(world, tmp_path):
    job, long_named, staged = json.loads(world.manifest()), tally(), tally()
    long_named.graph.output[2].name = long_named.graph.node[2].output[0] = "y" * 201
    helper.set_model_props(staged, {"grt.stages": '[{"endings": ["Too long"]}]'})
    rule = "1 to 40 of a-z, 0-9, - and _, starting with a letter or a digit"
    for mistake, words in (
        (lambda: Party.create("_bob", tmp_path), rule),
        (lambda: world.alice.add(world.bob.public.replace(b"bob", b"Bob")), f"`name` must be {rule}"),
        (
            lambda: describe(json.dumps(job | {"parties": {"Bob": "0" * 64}}).encode()),
            f"of `parties` must be {rule}",
        ),
        (lambda: describe(json.dumps(job | {"owners": {"x": "Bob"}}).encode()), rule),
        (lambda: world.manifest(owners={"\udcff": "bob"}), "no input '\\udcff'; name one of 'x'"),
        (lambda: world.seal(long_named, "long", state={"next": "sum"}), "rename it, with 1 to 200 printable"),
        (lambda: world.seal(staged, "staged"), rule),
    ):
        with pytest.raises(grt.InputError) as refusal:
            mistake()
        assert words in str(refusal.value)
        assert not any(raw in str(refusal.value) for raw in ("regex", "Expected", "$"))


def test_a_request_that_is_refused_uses_up_no_number(world):
    manifest, path = world.manifest(), world.folder / "numbered"
    with pytest.raises(grt.InputError):
        world.bob.seal_inputs(manifest, [{"z": INPUT}, {"z": np.zeros(5)}], path)
    assert not path.exists()
    assert [world.bob.seal_inputs(manifest, [{"z": INPUT}], path) for _ in range(2)] == [1, 2]


def test_a_wrong_file_as_a_request_is_refused_before_the_tee_would_end_the_job(world, tmp_path):
    manifest, host = world.manifest(), Device(tmp_path)
    files = {"job": manifest, "a": world.requests(manifest)["alice"], "b": world.requests(manifest)["bob"]}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    run = ("job", "run", "job", "--model", world.folder / "model.sealed", "-o", "alice=x", "-o", "bob=y")
    for bobs, cause in (("job", "job is not a sealed stream"), ("b", "a is request 1, b is request 2")):
        assert cause in host.refusal(2, *run, "--request", "alice=a", "--request", f"bob={bobs}")


def test_a_misspelt_party_or_state_is_named(world):
    with pytest.raises(grt.InputError, match="'Bob' is not a party; name one of owner, alice, bob"):
        world.manifest(owners={"x": "alice", "i": "alice", "z": "Bob"})
    with pytest.raises(grt.InputError, match="no input 'sun'; it has"):
        world.seal(tally(), "misspelt", state={"next": "sun"})
