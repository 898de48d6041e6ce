"""What keeps the start of a command short, and that it changes nothing else."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import typer

import grt
import grt_models
from grt.cli.app import app
from grt.cli.commands import build_app
from grt.cli.plain_values import take_plain_values
from grt.home.folder import Home
from grt.tee import launch
from grt.tee.attestation_report import make_report
from grt.tee.client import Tee
from grt_trust import identity_store
from support.commands import WAIT_SECONDS, Device, descendants

# Each process names its modules as it exits.
LIST_MODULES = """
import atexit, os, sys
def report():
    role = "tee" if "client_tee" in sys.orig_argv else "host"
    os.write(2, f"{role} {' '.join(sys.modules)}\\n".encode())
leave = os._exit
os._exit = lambda status: (report(), leave(status))
atexit.register(report)
"""
NEVER_LOADED = {
    "host": """
        aiohttp asyncio cloud_recorder cryptography drivershim grt.baselines.oracle grt.bench grt.cli.job
        grt.cluster grt.hosted grt.language grt.sealed grt.training grt_models grt_trust.boot.measurement
        onnx.reference onnxruntime pydantic rich ssl
    """,
    "tee": """
        asyncio client_tee.hosting.hosted_model client_tee.jobs.inference client_tee.jobs.training gpustack
        grt grt_trust.tls logging onnx ssl
    """,
}


def test_a_cached_run_loads_only_what_a_replay_needs(tmp_path):
    device = Device(tmp_path)
    (tmp_path / "m.onnx").write_bytes(grt_models.serialize("mnist"))
    device.outputs("run", "m.onnx", feeds={"input": np.ones((1, 1, 28, 28), np.float32)})
    (tmp_path / "sitecustomize.py").write_text(LIST_MODULES)
    done = device.attempt("run", "m.onnx", "--input", "in.npz", "-o", "out.npz", PYTHONPATH=str(tmp_path))
    assert done.returncode == 0, done.stderr
    lines = [line.split() for line in done.stderr.splitlines()]
    for role, names in NEVER_LOADED.items():
        (loaded,) = (set(modules) for first, *modules in lines if first == role)
        assert "numpy" in loaded and not loaded & set(names.split())


def test_closed_standard_streams_do_not_stop_a_command(tmp_path):
    np.savez(tmp_path / "in.npz", input=np.ones((1, 1, 28, 28), np.float32))
    device = Device(tmp_path)
    device.program = ("sh", "-c", '"$@" <&- >&- 2>&-', "sh", *device.program)
    device.run("run", "zoo:mnist", "--input", "in.npz", "-o", "out.npz", "--layers", ":")
    assert np.load(tmp_path / "out.npz")["output"].shape == (1, 10)


def test_little_is_loaded_before_the_tee_is_launched():
    code = "import sys, grt.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-P", "-c", code], text=True).split()
    assert "grt.tee.launch" in loaded and not {"msgspec", "numpy", "typer"} & set(loaded)


def test_a_program_that_calls_main_keeps_its_own_exit_status():
    code = "import contextlib, grt.cli\nwith contextlib.suppress(SystemExit): grt.cli.main()\nexit(7)"
    done = subprocess.run([sys.executable, "-P", "-c", code, "run", "--help"], capture_output=True)
    assert done.returncode == 7 and b"Usage" in done.stdout


def test_only_the_named_command_is_built_and_a_mistyped_one_is_offered_all():
    assert list(typer.main.get_command(build_app("cache")).commands) == ["cache"]
    assert {"cache", "run"} <= typer.main.get_command(build_app("rnu")).commands.keys()


def test_a_process_launched_ahead_serves_the_first_tee_and_is_endorsed(tmp_path):
    home, before = Home(tmp_path / "home"), descendants(os.getpid())
    with launch.launching_ahead():
        (ahead,) = descendants(os.getpid()).keys() - before.keys()
        with Tee(home, "cpu") as tee:
            assert tee.pid == ahead
            report = make_report(home, tee, "nonce")
    assert (home.folder / identity_store.update_certificate(report["measurement"])).exists()


def test_a_tee_does_not_go_on_when_its_endorsement_fails(tmp_path):
    home = Home(tmp_path / "home")
    home.ensure()
    (home.folder / identity_store.AUTHORITY_KEY).write_text("damaged")
    with Tee(home, "cpu") as tee:
        with pytest.raises(grt.Error, match=identity_store.AUTHORITY_KEY):
            tee.abandon()
        assert not tee.alive


def test_a_process_launched_ahead_ends_with_a_block_that_does_not_take_it():
    before = descendants(os.getpid()).keys()
    with launch.launching_ahead():
        assert descendants(os.getpid()).keys() - before
    assert descendants(os.getpid()).keys() <= before


def test_a_tee_whose_host_goes_before_the_settings_ends_quietly():
    command = [sys.executable, "-P", "-m", "client_tee"]
    done = subprocess.run(command, input=b"", capture_output=True, timeout=WAIT_SECONDS)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


def _commands(group):
    for command in group.commands.values():
        yield from _commands(command) if hasattr(command, "commands") else [command]


def _outcome(process, context, value):
    try:
        result = process(context, value)
    except Exception as error:
        return type(error), str(error)
    return type(result), result


@pytest.mark.parametrize("text", ["7", "a//b/", " é\udcff ", "", "unreadable", None])
def test_every_parameter_takes_a_plain_value_as_typer_would(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("unreadable").touch(0)
    for command in _commands(typer.main.get_command(app)):
        context = typer.Context(command)
        by_typer = [parameter.process_value for parameter in command.params]
        take_plain_values(command, context)
        for parameter, process in zip(command.params, by_typer, strict=True):
            several = parameter.multiple or parameter.nargs != 1
            value = parameter.default if text is None else (text, text) if several else text
            for each in (value, list(value)) if isinstance(value, tuple) else (value,):
                expected = _outcome(process, context, each)
                assert _outcome(parameter.process_value, context, each) == expected, parameter.name
