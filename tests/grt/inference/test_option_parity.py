"""The command line and the Python API have the same options, and those have the same effects."""

import inspect
import json
import shutil

import numpy as np
import onnx
import pytest
import typer.main

import grt
from grt.cli.app import app
from support.networks import small_network

FEEDS = {"x": np.ones((1, 3, 16, 16), np.float32)}

# Python's names for the options that the command line spells differently.
SPELLINGS = {"shape": "shapes", "dim": "dims", "bound": "bounds", "file": "recording"}
# Python passes and returns values where a command reads files, writes files and prints.
FILES_AND_PRINTING = {"inputs", "output", "as_json"}
ONNXRUNTIME_OPTIONS = {
    *("path_or_bytes", "sess_options", "providers", "provider_options"),
    *("disabled_optimizers", "enable_fallback", "read_config_from_model"),
}


def command_defaults(name):
    command = typer.main.get_command(app)
    for word in name.split():
        command = command.commands[word]
    params = [param for param in command.params if param.name not in FILES_AND_PRINTING]
    return {SPELLINGS.get(param.name, param.name): param.default for param in params}


def python_defaults(*functions):
    return {
        name: param.default
        for function in functions
        for name, param in inspect.signature(function).parameters.items()
        if name not in {"self", *ONNXRUNTIME_OPTIONS}
    }


SESSION = (grt.Session, grt.Session.prepare)
# `--repeat` is a loop in Python, and `--layers` is `run_layers`.
LOOPS_AND_CALLS = {"repeat", "layers"}
HOSTED = {"owner", "digest", "allow_unconfined", "pad"}
VERIFYING = {"verify", "tolerance"}
RECORDING = python_defaults(grt.record).keys() - {"model", "trace"}

# Each row: a command, its counterpart, the options that only the command has, and those only in Python.
PAIRS = [
    # `--platform` only says that optee cannot, and `--cluster` is `Cluster.record`.
    ("record", (grt.record,), {"platform", "cluster"}, set()),
    ("seal weights", (grt.seal_weights,), set(), {"path"}),
    ("run", SESSION, LOOPS_AND_CALLS, {"recording"}),
    ("replay", SESSION, LOOPS_AND_CALLS, RECORDING | VERIFYING | HOSTED | {"offline"}),  # it never records
    (
        "cache add",
        SESSION,
        set(),
        VERIFYING | HOSTED | {"recording", "offline", "engine", "platform", "state", "seed"},
    ),  # it never runs
]


@pytest.mark.parametrize(
    ("command", "functions", "only_command", "only_python"), PAIRS, ids=[p[0] for p in PAIRS]
)
def test_an_option_of_one_is_an_option_of_the_other(command, functions, only_command, only_python):
    flags, keywords = command_defaults(command), python_defaults(*functions)
    assert flags.keys() - keywords.keys() == only_command
    assert keywords.keys() - flags.keys() == only_python
    for name in (flags.keys() & keywords.keys()) - {"model", "chain"}:
        assert (flags[name] or None) == (keywords[name] or None), f"the defaults of {name} differ"


def test_only_a_session_has_no_default_chain():
    assert [command_defaults(name)["chain"] for name in ("record", "run", "cache add")] == [1, 1, 1]
    assert [python_defaults(function)["chain"] for function in (grt.record, grt.Session)] == [1, None]


@pytest.fixture
def server(served, device, monkeypatch):
    """The recorder's address. The device has a history, an empty cache and model.onnx."""
    shutil.copytree(served[0].home, device.home, ignore=shutil.ignore_patterns("recordings"))
    monkeypatch.setenv("GRT_HOME", str(device.home))
    onnx.save(small_network(0), device.folder / "model.onnx")
    np.savez(device.folder / "in.npz", **FEEDS)
    grt.record(small_network(0), server=served[1])
    shutil.rmtree(device.home / "recordings")
    (device.home / "recordings").mkdir()
    return served[1]


def report_of_session(device, server, **options):
    with grt.Session(small_network(0), server=server, chain=1, **options) as session:
        session.run(None, FEEDS)
        return session.last_report


def report_of_record(device, server, **options):
    return grt.record(small_network(0), server=server, **options).report


def report_of_run(device, server, **options):
    flags = [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
        for name, value in options.items()
    ]
    return device.report(
        "run", "model.onnx", "--input", "in.npz", "-o", "out.npz", "--server", server, *flags
    )


@pytest.mark.parametrize("report_of", [report_of_session, report_of_record, report_of_run])
def test_a_recording_can_be_cold_or_have_mispredictions_injected(device, server, report_of):
    injected = report_of(device, server, inject_mispredictions=2)
    assert injected["injected_mispredictions"] == 2
    device.run("cache", "prune")
    cold = report_of(device, server, cold=True)
    assert cold["injected_mispredictions"] == 0
    assert cold["blocking_round_trips"] > injected["blocking_round_trips"]


def test_the_driver_reaches_the_recorder(device, server):
    for report_of in (report_of_session, report_of_record):
        with pytest.raises(grt.InputError, match="it offers mali"):
            report_of(device, server, driver="other")
    assert "it offers mali" in device.refusal(
        2, "cache", "add", "model.onnx", "--server", server, "--driver=other"
    )


def test_cache_add_takes_the_options_for_recording(device, server):
    add = ("cache", "add", "model.onnx", "--server", server)
    assert "predicts nothing" in device.refusal(2, *add, "--mode=m", "--inject-mispredictions=1")
    assert "20ms,80mbps" in device.refusal(2, *add, "--link=5g")
    history = (device.home / "history").read_bytes()
    facts = device.report(*add, "--mode=mds", "--link=1ms,1gbps", "--cold", "--inject-mispredictions=1")
    assert facts == {"recorded": 1, "cached": 0}
    assert (device.home / "history").read_bytes() == history


def test_a_timeline_comes_only_with_trace(server):
    assert grt.record(small_network(0), server=server).timeline is None
    assert json.loads(grt.record(small_network(0), server=server, trace=True).timeline)["traceEvents"]


def test_a_session_reports_what_it_recorded_and_how_long_it_ran(server):
    with grt.Session(small_network(0), server=server) as session:
        assert session.last_report is session.timings is None
        session.prepare()
        assert (session.last_report["jobs"], session.timings) == (8, None)
        session.run(None, FEEDS)
        first = session.timings
        assert 0 < first.kernel_seconds < first.run_seconds and first.load_seconds > 0
        session.run(None, FEEDS)
        assert session.timings is not first and session.timings.load_seconds == first.load_seconds
    with grt.Session(small_network(0), offline=True, engine="numpy") as session:
        session.run(None, FEEDS)
        assert (session.last_report, session.timings.engine) == (None, "numpy")
