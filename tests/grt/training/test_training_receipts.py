"""Receipts of joint training. The cluster's and the adapters' tests check theirs too."""

import pickle

import onnx
import pytest

import grt
from grt.home.folder import Home
from grt.sealed import verify_receipt
from support.commands import Device
from support.parties import trust
from support.training import opened


def flip_a_weight(model):
    tensor = model.graph.initializer[0]
    tensor.raw_data = bytes([tensor.raw_data[0] ^ 1]) + tensor.raw_data[1:]


def move_a_weight(model):
    first, second, *_ = model.graph.initializer
    first.raw_data, second.raw_data = first.raw_data[:-4], first.raw_data[-4:] + second.raw_data


def change_the_graph(model):
    next(each for each in model.graph.node if each.op_type == "Relu").op_type = "Abs"


def add_a_tensor(model):
    model.graph.initializer.add(name="more")


def test_a_receipt_covers_the_weights_and_the_graph_for_each_receiver(venture, checkpoint, tmp_path):
    _, files = venture.train(manifest := venture.manifest(), checkpoint)
    for party in (venture.alice, venture.bob):
        trained = pickle.loads(pickle.dumps(opened(party, manifest, files[party.name])))
        statement = verify_receipt(manifest, trained.receipt(), trained.model, home=venture.host).statement
        assert (statement.receiver, statement.resumed_after, statement.in_cluster) == (party.name, 0, False)
    receipt, path = trained.receipt(), tmp_path / "trained.onnx"
    for change in (flip_a_weight, move_a_weight, change_the_graph, add_a_tensor):
        onnx.save(trained.model, path)
        assert verify_receipt(manifest, receipt, path, home=venture.host).statement == statement
        change(model := onnx.load(path))
        onnx.save(model, path)
        with pytest.raises(grt.TrustError, match="the result does not match the receipt"):
            verify_receipt(manifest, receipt, path, home=venture.host)
    for other in (checkpoint, tmp_path):
        with pytest.raises(grt.TrustError, match=r"not an ONNX model|no adapter"):
            verify_receipt(manifest, receipt, other, home=venture.host)
    flip_a_weight(trained.model)
    with pytest.raises(grt.InputError, match="would not match"):
        trained.receipt()


@pytest.mark.slow
def test_a_third_party_is_told_that_a_run_was_resumed(venture, checkpoint, tmp_path):
    _, unfinished = venture.train(manifest := venture.manifest(), checkpoint, until=9)
    assert not unfinished["bob"]
    (tmp_path / "job.json").write_bytes(manifest)
    (tmp_path / "result").write_bytes(venture.train(manifest, checkpoint, resume=True)[1]["bob"])
    (bob := Device(tmp_path)).home = venture.folder / "bob"
    bob.run("job", "open", "job.json", "result", "-o", "trained.onnx", "--receipt", "receipt")
    Home((auditor := Device(tmp_path)).home).ensure()
    trust(auditor.home, venture.host.folder)
    assert "resumed after step 8," in auditor.run("job", "verify", "job.json", "receipt", "trained.onnx")
