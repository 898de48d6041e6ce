"""A newcomer's mistake gets an error that names the cause and says what to do."""

import numpy as np
import onnx
import pytest

import grt
from grt.cli.app import app
from grt.home.folder import Home
from grt.model import Model
from grt_trust.attestation.policy import load_policy
from support.networks import graph_model
from support.training import node


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRT_HOME", "home")
    return lambda line: app(line.split(), standalone_mode=False)


def test_the_wrong_root_file_changes_no_trust(run, tmp_path):
    with pytest.raises(grt.InputError, match="is not a home"):
        run(f"trust revoke {'0' * 40}")
    assert not (tmp_path / "home").exists()
    run("init")
    for line in ("trust add home/root.pem --only recorders", "trust revoke home/root.pem"):
        with pytest.raises(grt.InputError, match="this home's own"):
            run(line)
    assert load_policy(tmp_path / "home").revision == 1


def test_revoking_a_root_twice_still_lets_it_be_added_again(run, tmp_path):
    Home(tmp_path / "other").ensure()
    for verb in ("add", "revoke", "revoke", "add"):
        run(f"trust {verb} other/root.pem")
    assert len(load_policy(tmp_path / "home").devices.roots) == 2


@pytest.mark.parametrize("command", ["run m.onnx", "native m.onnx", "replay m.grt --model m.onnx"])
def test_the_output_cannot_replace_a_named_input(run, command):
    np.save("a=b.npy", np.zeros(1))
    with pytest.raises(grt.InputError, match=r"would replace a=b\.npy"):
        run(f"{command} --input x=a=b.npy -o a=b.npy")
    with pytest.raises(grt.InputError, match=r"m\.(onnx|grt)"):
        run(f"{command} --input x=a=b.npy -o out.npy")


@pytest.mark.parametrize("command", ["run", "native", "record", "seal weights", "seal model"])
def test_the_output_cannot_replace_a_pins_file(run, command):
    np.save("k.npy", np.zeros(1))
    with pytest.raises(grt.InputError, match=r"would replace k\.npy"):
        run(f"{command} m.onnx --pin k=k.npy -o k.npy")


def test_a_misspelt_accessor_is_pointed_out(run, tmp_path, capsys):
    (tmp_path / "a.c").write_text("unsigned rd(unsigned);\nunsigned f(void) { return rd(4); }\n")
    (tmp_path / "n.toml").write_text("format = 1\n[readers]\nrd.offset = 0\nread.offset = 0\n")
    run("instrument a.c --names n.toml --dry-run")
    assert "names read, which nothing calls" in capsys.readouterr().err
    with pytest.raises(grt.InputError, match="with --names"):
        run("instrument a.c n.toml")


def test_a_trace_of_another_gpu_is_not_held_against_ours(run, tmp_path):
    (tmp_path / "t.csv").write_text("0,R,0x00000000,90930000\n")
    with pytest.raises(grt.InputError, match="0x90930000, is not simulated"):
        run("check-trace t.csv")


@pytest.mark.parametrize(("start", "kind"), [(b"GRT-REC\n", "a recording"), (b"PK\3\4", "a zip file")])
def test_another_kind_of_file_is_not_called_a_damaged_model(start, kind):
    with pytest.raises(grt.InputError, match=f"not an ONNX model, but {kind}"):
        Model.load(start + bytes(50))


def test_an_input_that_is_longer_than_a_table_of_positions_is_refused_before_recording():
    nodes = [
        node("Size", "x", "n"),
        node("Range", "zero n one", "at"),
        node("Gather", "table at", "p"),
        node("Add", "x p"),
    ]
    weights = {"zero": np.int64(0), "one": np.int64(1), "table": np.ones(4, "f4")}
    assert Model.load(graph_model(nodes, {"x": np.ones(4, "f4")}, weights=weights)).split().skeleton
    with pytest.raises(grt.InputError, match="longer than the model allows"):
        Model.load(graph_model(nodes, {"x": np.ones(5, "f4")}, weights=weights)).split()


def test_outputs_go_to_an_npy_and_a_replay_names_the_shape_that_it_is_for(run):
    model = graph_model([node("Relu", "x")], {"x": np.ones(2, "f4")})
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
    onnx.save(model, "m.onnx")
    run("record m.onnx --dim n=2 -o m.grt")
    np.save("in.npy", [-1.0, 2.0])
    run(replay := "replay m.grt --model m.onnx --input in.npy -o out.npy")
    assert np.load("out.npy").tolist() == [0, 2]
    np.save("in.npy", [1.0])
    with pytest.raises(grt.InputError, match="is 1, and the recording is for 2"):
        run(replay)
    with pytest.raises(grt.InputError, match="as recording="):
        grt.Session("m.onnx", "m.grt")


def test_an_npy_for_several_outputs_is_refused_before_any_recording(run):
    nodes = [node("Relu", "x"), node("Neg", "x", "z")]
    onnx.save(graph_model(nodes, {"x": np.ones(2, "f4")}, ("y", "z")), "m.onnx")
    np.save("in.npy", [1.0, 2.0])
    with pytest.raises(grt.InputError, match="cannot hold the outputs 'y', 'z'"):
        run("run m.onnx --input in.npy -o out.npy --offline")


def test_include_folders_and_macros_need_no_double_dash(run, tmp_path, capsys):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/own.h").write_text("#include <linux/io.h>\n")
    (tmp_path / "a.c").write_text('#include "own.h"\nunsigned f(void *base) { return GET(base); }\n')
    run("instrument a.c -Ifolder -DGET=readl --dry-run")
    assert "Register sites: 1" in capsys.readouterr().out


def test_inputs_that_differ_on_a_named_dimension_are_pointed_out():
    model = graph_model([node("Add", "a b")], dict.fromkeys("ab", np.ones(1, "f4")))
    for port in model.graph.input:
        port.type.tensor_type.shape.dim[0].dim_param = "seq"
    with pytest.raises(grt.InputError, match=r"do not broadcast.*'seq' the sizes \[5, 8\]"):
        Model.load(model).split({"a": (8,), "b": (5,)})
