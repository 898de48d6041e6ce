"""Runs the commands and code that the manual shows, and follows its links."""

import json
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import typer

import grt
import grt_models
from gpustack.compiler.operators import OPERATORS
from grt.bench.language.files import quantised
from grt.cli.app import app
from grt.home.folder import Home
from grt.hosted import releases
from grt.model import Model
from grt.sealed import Party, SealedData, SealedModel
from grt.training import Plan, TrainingStep
from support.commands import GRT
from support.hosting import tiny_chat_model
from support.language_models import like_smollm
from support.manual import Reader, blocks, commands, parse
from support.networks import graph_model, oracle, run_on_engine
from support.paths import ROOT
from support.training import classifier, examples_of, node

PAGES = {path.stem: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
# These need minutes, Linux's source, a real GPU's trace and QEMU. Their commands have tests of their own.
ONLY_PARSED = ("performance", "drivers", "debugging", "trustzone", "porting")


def save_model(reader, shape, *open_sizes):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    model = graph_model([node("Relu", "input")], {"input": x})
    for dim, name in zip(model.graph.input[0].type.tensor_type.shape.dim, open_sizes, strict=False):
        dim.dim_param = name
    onnx.save(model, "model.onnx")
    np.savez("in.npz", input=x)
    reader.names |= {"grt": grt, "x": x}


def under_one_authority(reader, *others):
    (maker := Home(reader.folder / "host")).ensure()
    for name in others:
        Home(reader.folder / name).ensure(maker=maker.folder, recorder=False)
    for module in ("grt.sealed.offers", "grt.hosted.link"):
        reader.monkeypatch.setattr(f"{module}.shortfall", lambda _: "")  # not every kernel has Landlock


def stand_in_for_the_hub():
    """A folder of that name comes first."""
    return like_smollm(Path("HuggingFaceTB/SmolLM2-135M-Instruct"))


def language_models(reader):
    path, _ = quantised(str(stand_in_for_the_hub()), Path(), None)
    path.rename("model.gguf")
    yield
    assert list(Path("host").rglob("*.grt"))


def readme(reader):
    stand_in_for_the_hub()
    save_model(reader, (1, 4))
    yield
    assert np.array_equal(np.load("out.npz")["y"], reader.names["outputs"][0])


def usage(reader):
    save_model(reader, (1, 3, 224, 224), "batch")
    under_one_authority(reader, "device", "verifier")
    Path("maker").symlink_to("host")
    reader.serve("host")
    yield
    assert np.array_equal(reader.names["output"], reader.names["x"].clip(0))


def bringing_models(reader):
    save_model(reader, (1, 64), "batch", "sequence")
    model = onnx.load("model.onnx")
    yield
    assert np.array_equal(np.load("out.npz")["y"], oracle(model, np.load("in.npz"))["y"])


def engines(reader):
    save_model(reader, (1, 16))
    onnx.save(grt_models.chain(10), "model.onnx")
    reader.shell("grt record model.onnx -o model.grt")
    yield
    assert len(reader.names["front"].layers) == 3 and reader.names["back"].outputs


def operations(reader):
    yield
    assert Path("mnist.grt").exists() and list(Path("cloud").glob("hardware/revocations/*"))


def sealed_inference(reader):
    save_model(reader, (1, 4))
    reader.parties = ("owner", "user")
    under_one_authority(reader, *reader.parties, "auditor")
    x = reader.names["x"]
    nodes = [node("Add", "x h_in", "h_out"), node("Identity", "h_out")]
    onnx.save(graph_model(nodes, {"x": x, "h_in": x}, ("y", "h_out")), "rnn.onnx")
    reader.names |= {"owners_home": "owner", "users_home": "user", "sequence": [x, x]}
    yield
    assert np.array_equal(np.load("out.npz")["y"], x.clip(0))
    assert np.array_equal(reader.names["outputs"]["y"], x.clip(0)) and np.array_equal(
        reader.names["y"], 2 * x
    )


def hosted_models(reader):
    save_model(reader, (1, 4))
    reader.parties, reader.programmer = ("owner", "user"), "user"
    under_one_authority(reader, *reader.parties)
    Path("maker").symlink_to("host")
    tiny_chat_model(Path("HuggingFaceTB/SmolLM2-135M-Instruct"))
    owner, user = (Party.create(name, name) for name in reader.parties)
    owner.add(user.public)
    owner.seal_model("model.onnx", "other.sealed")
    url = reader.listen("host", "host", "other.sealed", "http://other-host:8471")
    with pytest.warns(releases.ExposedToHost):
        releases.release(url, "other.sealed", ["user"], home="owner")
    reader.names["owners_home"] = "owner"
    yield
    assert (
        reader.names["answer"].usage.completion_tokens and reader.names["report"].used["user"].requests == 1
    )
    assert np.array_equal(reader.names["output"], reader.names["x"].clip(0))


def joint_training(reader):
    reader.parties = ("alice", "bob")
    under_one_authority(reader, *reader.parties, "auditor")
    onnx.save(classifier(), "model.onnx")
    for label, name in enumerate(("alice", "bob", "own")):
        np.savez(f"{name}.npz", **examples_of(label, 64))
    images, labels = examples_of(1, 64).values()
    reader.names |= {name: Party.create(name, name) for name in reader.parties}
    reader.names |= {"grt": grt, "images": images, "labels": labels}
    yield
    assert oracle("trained.onnx", {"x": np.eye(4, dtype="f4")})["y"][:2].argmax(1).tolist() == [0, 1]
    assert len(reader.names["losses"]) == 10 and reader.names["trained"].graph.initializer


def fine_tuning(reader):
    reader.parties = ("alice", "bob")
    under_one_authority(reader, *reader.parties)
    for name in reader.parties:
        Party.create(name, name)
    (stand_in_for_the_hub() / "tokenizer_config.json").write_text('{"eos_token": "th"}')
    Path("texts.jsonl").write_text('{"text": "a quick brown fox"}\n' * 20)
    yield
    before, *_, after = reader.names["scores"]
    assert after.loss < before.loss and Path("adapter/adapter_config.json").exists()


def several_devices(reader):
    reader.parties = ("alice", "bob")
    under_one_authority(reader, *reader.parties)
    parties = alice, bob = [Party.create(name, name) for name in reader.parties]
    alice.add(bob.public), bob.add(alice.public)
    alice.seal_step(TrainingStep(classifier(), batch=32), "model.sealed")
    model, plan = SealedModel("model.sealed"), Plan(2, 0.05)
    for label, party in enumerate(parties):
        party.seal_data(model, [examples_of(label, 64)], f"{party.name}.data")
    data = [SealedData(f"{name}.data") for name in reader.parties]
    reader.names |= {"address": "local:2", "model": model, "data": data, "plan": plan, "parties": parties}
    yield
    assert oracle("trained.onnx", {"x": np.eye(4, dtype="f4")})["y"][:2].argmax(1).tolist() == [0, 1]
    assert len(reader.names["steps"]) == 4


def formats(reader):
    reader.shell(
        "grt init; grt trust export > root.pem; grt attest --format eat --nonce 5f1c9e07 > report.json"
    )
    yield
    report = json.loads(Path("report.json").read_text())
    root = Path("root.pem").read_bytes()
    claims = reader.names["claims_of"](report["token"], root, "5f1c9e07", report["measurement"])
    assert claims["grt_device"] == report["device"]


def contributing(reader):
    reader.callback(OPERATORS.pop, "SquarePlus", None)
    yield
    feeds = {"x": np.array([0, 1.5], np.float32)}
    split = Model.load(graph_model([node("SquarePlus", "x")], feeds)).split()
    assert run_on_engine(split, feeds)["y"].tolist() == [1, 2]


# Each provides what its page takes for granted, yields while that is followed, and checks the outcome.
SETTINGS = {"README": readme, "models": bringing_models} | {
    it.__name__.replace("_", "-"): it
    for it in (
        usage,
        engines,
        language_models,
        operations,
        sealed_inference,
        hosted_models,
        joint_training,
        fine_tuning,
        several_devices,
        formats,
        contributing,
    )
}


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name == "several-devices"))
        for name, path in PAGES.items()
        if blocks(path) and name not in ONLY_PARSED
    ],
)
def test_a_page_can_be_followed(page, tmp_path, monkeypatch):
    with Reader(tmp_path, monkeypatch) as reader:
        next(setting := SETTINGS[page](reader))
        for language, block in blocks(PAGES[page]):
            (reader.python if language == "python" else reader.shell)(block)
        next(setting, None)


def test_every_other_command_that_is_shown_exists():
    shown = [
        text
        for path in PAGES.values()
        for kind, it in blocks(path)
        if kind == "sh"
        for _, text in commands(it)
    ]
    for first, *rest in (shlex.split(text.partition(" > ")[0].removesuffix("&")) for text in shown):
        if first == "grt":
            parse(rest)
        elif first == "make":
            assert f"\n{rest[0]}:" in (ROOT / "Makefile").read_text()
        else:
            assert (
                first.startswith("GRT_HOME=")
                or first in ("pip", "python", "kill", "wait")
                or (ROOT / first).exists()
            )


def test_every_link_leads_somewhere():
    for path in PAGES.values():
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
            found = path.parent / target if target else path
            assert found.exists(), (path.name, target)
            headings = re.findall(r"^#+ (.*)", found.read_text(), re.M) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings]
            assert not anchor or anchor in anchors, (path.name, target, anchor)


def test_each_guarantee_names_tests_that_exist():
    shown = re.findall(r"`(\w+/[\w/]+\.py)`(?:: ((?:`\w+`(?:, )?)+))?", PAGES["security"].read_text())
    assert len(shown) > 50
    for file, names in shown:
        source = (ROOT / "tests" / file.removeprefix("tests/")).read_text()
        assert not [name for name in re.findall(r"\w+", names) if f"def test_{name}(" not in source], file


def test_the_reference_is_current():
    page = runpy.run_path(str(ROOT / "scripts/reference.py"))["page"]()
    assert page == PAGES["reference"].read_text(), "run scripts/reference.py"


def test_each_commands_help_has_an_example_that_parses():
    pending = list(typer.main.get_command(app).commands.values())
    for command in pending:
        pending += getattr(command, "commands", {}).values()
        if not hasattr(command, "commands"):
            parse(shlex.split(command.epilog.splitlines()[-1].partition(" > ")[0])[1:])


def test_help_is_by_task_and_loads_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *GRT[1:], "--help"], capture_output=True, text=True
    )
    assert re.search(r"Run a model:\n  demo .*Measure:\n  bench .*Examples:", done.stdout, re.S)
    loaded = set(re.findall(r"\| +(\w+)$", done.stderr, re.M))
    assert "typer" in loaded and not loaded & {"numpy", "onnx", "aiohttp", "cryptography", "clang", "rich"}


def test_the_shell_completes_commands():
    asked = {"_GRT_COMPLETE": "complete_bash", "COMP_WORDS": "grt job re", "COMP_CWORD": "2"}
    assert subprocess.run(GRT, env=os.environ | asked, capture_output=True, text=True).stdout.split() == [
        "resume"
    ]
