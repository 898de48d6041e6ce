"""Sealed inference whose sizes vary, through real TEEs and against onnxruntime."""

import contextlib
import io
import json
import struct
from pathlib import Path

import msgspec
import numpy as np
import onnx
import pytest
from onnx import helper

import grt
from client_tee.protocol import commands
from grt.sealed import SealedModel, describe, model_file, new_manifest, plaintext
from grt.sealed.disk_space import results_size
from grt.sealed.manifests import parse_manifest
from grt.tee.client import Tee
from grt.training import TrainingStep
from grt_trust.boot.keys import derive_key
from support.manual import Reader
from support.networks import assert_same_outputs, graph_model, oracle
from support.sealed import World, opened, spare_room
from support.training import node

FLOAT, BOOL, INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.BOOL, onnx.TensorProto.INT64


def model_of(nodes, inputs, outputs, **weights):
    """`inputs` gives each one's type and shape, in which a size may be a name."""
    model = graph_model(nodes, {}, outputs.split(), weights)
    model.graph.input.extend(helper.make_tensor_value_info(name, *kind) for name, kind in inputs.items())
    return model


def body(nodes, inputs, outputs):
    """Its inputs are scalars."""
    inputs = [helper.make_tensor_value_info(name, kind, []) for name, kind in inputs.items()]
    outputs = [helper.make_tensor_value_info(name, kind, None) for name, kind in outputs.items()]
    return helper.make_graph(nodes, "body", inputs, outputs)


def finder():
    """Alice's x and Bob's z share their rows. Alice's `count` decides the length of `steps`."""
    nodes = [
        node("Add", "x z", "sum"),
        node("MatMul", "sum w", "y"),
        node("Relu", "y", "positive"),
        node("NonZero", "positive", "found"),
        node("Range", "zero count one", "steps"),
        node("Gather", "w index", "row"),
    ]
    inputs = {"x": (FLOAT, ["n", 2]), "z": (FLOAT, ["n", 2]), "count": (INT64, []), "index": (INT64, [])}
    w = np.array([[1, -2, 3], [-4, 5, 6]], np.float32)
    return model_of(nodes, inputs, "y found steps row", w=w, zero=np.int64(0), one=np.int64(1))


def feeds_of(rows, count=3, index=0):
    x, z = np.random.default_rng(rows).standard_normal((2, rows, 2), np.float32)
    return {"x": x, "z": z, "count": np.array(count), "index": np.array(index)}


class Sealed:
    """A sealed model and its manifest. Bob gives any input z, and Alice all else. She gets every output."""

    def __init__(self, world, model, recording, **options):
        self.world, self.model, self.recording = world, model, recording
        (stage,) = model.card.stages
        self.owners = {name: "bob" if name == "z" else "alice" for name in stage.inputs}
        self.manifest = new_manifest(
            model,
            recording,
            [party.public for party in world.parties],
            owners=self.owners,
            receivers=dict.fromkeys(stage.outputs, ("alice",)),
            allow_unconfined=True,
            home=world.host,
            **options,
        )

    def start(self):
        self.job = self.world.attest(self.manifest, self.recording)
        for party in self.world.parties:
            self.job.add(party.approve(self.manifest, self.job.attestation, self.recording))
        return self

    def requests(self, records):
        return {
            party.name: self.world.request(
                self.manifest,
                party,
                [{k: v for k, v in feeds.items() if self.owners[k] == party.name} for feeds in records],
            )
            for party in self.world.parties
            if party.name in self.owners.values()
        }

    def results(self, requests):
        return self.world.run(self.job, requests, self.model)["alice"]

    def outputs(self, records):
        return self.world.alice.open(self.manifest, io.BytesIO(self.results(self.requests(records))))


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """One TEE process serves all its jobs."""
    world = World(tmp_path_factory.mktemp("world"))
    with world.recorder, Tee(world.host) as world.tee:
        yield world


@pytest.fixture
def quick(world, monkeypatch):
    monkeypatch.setattr("grt.sealed.job.Tee", lambda *_: contextlib.nullcontext(world.tee))
    return world


@pytest.fixture(scope="module")
def found(world):
    return world.seal(finder(), "finder", dims={"n": range(65)}, bounds={"steps": 8})


def test_each_record_has_its_own_shapes_and_only_their_bytes(quick, found):
    sealed = Sealed(quick, *found).start()
    records = [feeds_of(5), feeds_of(0, count=0), feeds_of(64, count=8), feeds_of(1)]
    for have, feeds in zip(sealed.outputs(records), records, strict=True):
        assert_same_outputs(have, oracle(finder(), feeds))
    short, long = (sealed.requests([feeds_of(rows)]) for rows in (1, 9))
    assert len(long["bob"]) - len(short["bob"]) == 8 * 2 * 4
    assert len(sealed.results(short)) < len(sealed.results(long))


@pytest.mark.parametrize("pad", [False, True])
def test_a_receipt_holds_each_record_to_its_own_shapes(quick, found, tmp_path, monkeypatch, pad):
    sealed = Sealed(quick, *found, pad=pad).start()
    requests = sealed.requests([feeds_of(5), feeds_of(0, count=0), feeds_of(2)])
    with Reader(tmp_path, monkeypatch) as reader:
        Path("job.json").write_bytes(sealed.manifest)
        Path("results").write_bytes(sealed.results(requests))
        quick.bob.disclose(sealed.manifest, io.BytesIO(requests["bob"]), "bobs.npz")
        reader.shell(f"GRT_HOME={quick.folder}/alice grt job open job.json results -o out.npz --receipt it")
        verifying = f"GRT_HOME={quick.folder}/host grt job verify job.json it out.npz --inputs bobs.npz"
        reader.shell(verifying)
        arrays = dict(np.load("out.npz"))
        np.savez("out.npz", **arrays | {"y.0": arrays["y.0"][:4], "y.1": arrays["y.0"][4:]})
        with pytest.raises(grt.TrustError, match="contents differ"):
            reader.shell(verifying)


def test_with_padding_the_host_sees_the_same_lengths_for_any_shapes_and_any_failure(quick, found):
    sealed, seen = Sealed(quick, *found, pad=True).start(), set()
    for first in (
        feeds_of(3, count=9),
        feeds_of(2, index=2),
        feeds_of(2) | {"z": np.ones((3, 2))},
        feeds_of(64),
        feeds_of(0),
    ):
        requests = sealed.requests([first, feeds_of(7)])
        steps = list(sealed.job.run(sealed.model, {k: io.BytesIO(v) for k, v in requests.items()}))
        seen.add((*map(len, requests.values()), *(len(step["alice"]) for step in steps)))
    assert len(seen) == 1
    results = b"".join(step["alice"] for step in steps)
    assert len(results) + spare_room(quick.alice, sealed.manifest, results) == results_size(
        parse_manifest(sealed.manifest), "alice", {"bob": len(requests["bob"])}
    )
    for have, rows in zip(opened(quick.alice, sealed.manifest, results), (0, 7), strict=True):
        assert_same_outputs(have, oracle(finder(), feeds_of(rows)))
    assert "is padded" in describe(sealed.manifest) and "SEES THE LENGTH" not in describe(sealed.manifest)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (feeds_of(3, count=9), r"in record 2, .* passed its bound of 8; .* larger --bound\Z"),
        (feeds_of(3, index=2), "index is out of range"),
        (feeds_of(3) | {"z": np.ones((1, 2))}, r"in record 2, inputs .* size that they share.*again\Z"),
    ],
)
def test_a_record_that_fails_gives_no_result_and_the_job_goes_on(quick, found, bad, cause):
    sealed = Sealed(quick, *found).start()
    outputs = sealed.outputs([feeds_of(2), bad, feeds_of(4)])
    assert_same_outputs(next(outputs), oracle(finder(), feeds_of(2)))
    with pytest.raises(grt.InputError, match=cause):
        next(outputs)
    assert_same_outputs(*sealed.outputs([feeds_of(4)]), oracle(finder(), feeds_of(4)))


def test_the_length_of_a_failed_record_tells_nothing_of_the_size_that_failed(quick, found):
    sealed = Sealed(quick, *found).start()
    assert len({len(sealed.results(sealed.requests([feeds_of(3, count)]))) for count in (9, 10**6)}) == 1


def test_a_party_refuses_a_shape_outside_the_range(quick, found):
    with pytest.raises(grt.InputError, match=r"shape 65x2; expected float32 of shape 0\.\.64x2"):
        Sealed(quick, *found).requests([feeds_of(65)])


@pytest.mark.parametrize(
    ("rows", "size", "cause"),
    [
        (65, 65 * 8, r"in bob's request, the shape of 'z' is outside its range, 0\.\.64x2; seal"),
        (2**64 - 1, 8, "outside its range"),
        (3, 2 * 8, "fewer records"),
        (3, 3 * 8 + 1, "fewer records"),
    ],
)
def test_the_tee_refuses_a_party_that_lies_about_a_shape(quick, found, monkeypatch, rows, size, cause):
    sealed, honest = Sealed(quick, *found).start(), plaintext.record_bytes
    lie = struct.pack("<Q", rows) + bytes(size)
    monkeypatch.setattr(plaintext, "record_bytes", lambda *it: lie if it[1] == "bob" else honest(*it))
    with pytest.raises(grt.TrustError, match=cause):
        sealed.outputs([feeds_of(3)])


def resealed(world, model, **changes):
    """The same model, with a card that its owner has changed and signed."""
    card = msgspec.structs.replace(model.card, **changes).signed_by(derive_key(world.owner._secret))
    (path := world.folder / "lying.sealed").write_bytes(model_file.file_header(card, model.skeleton))
    return SealedModel(path)


def test_a_card_must_state_the_recordings_ranges(quick, found):
    model, recording = found
    x, z, *others = model.card.inputs
    manifest = json.loads(Sealed(quick, *found).manifest)
    for changes in (
        {"ranges": ((1, 64), *model.card.ranges[1:])},
        {"inputs": (x, msgspec.structs.replace(z, shape=(-2, 2)), *others)},
        {"inputs": (x, msgspec.structs.replace(z, capacity=2), *others)},
    ):
        card = json.loads(resealed(quick, model, **changes).card.encode())
        with pytest.raises(grt.TrustError, match="not of the model that its owner sealed"):
            quick.attest(json.dumps(manifest | {"model": card}).encode(), recording)
    for changes in ({"ranges": ()}, {"version": 1}, {"ranges": ((9, 8), *model.card.ranges[1:])}):
        with pytest.raises(grt.InputError, match="do not fit its shapes"):
            resealed(quick, model, **changes)


def test_an_output_must_keep_to_the_card(quick, found, monkeypatch):
    honest = plaintext._named_tensors

    def understated(split):
        inputs, outputs, ranges = honest(split)
        return inputs, outputs, (ranges[0], (0, 2), *ranges[2:])

    monkeypatch.setattr(plaintext, "_named_tensors", understated)
    quick.owner.seal_model(finder(), quick.folder / "sly", dims={"n": range(65)}, bounds={"steps": 8})
    with pytest.raises(grt.TrustError, match=r"does not keep to its card: .*'y'.*0\.\.2x3"):
        Sealed(quick, SealedModel(quick.folder / "sly"), found[1]).start().outputs([feeds_of(3)])


def test_only_a_model_whose_sizes_vary_gets_the_new_version(world, found):
    fixed, varying = json.loads(world.manifest(pad=True)), json.loads(Sealed(world, *found).manifest)
    assert [it["version"] for it in (fixed, fixed["model"], varying, varying["model"])] == [1, 1, 2, 2]
    assert not any(key in json.dumps(fixed) for key in ("padded", "ranges", "capacity", "bound_checks"))
    with pytest.raises(grt.InputError, match="later release"):
        describe(json.dumps(varying | {"version": 99}).encode())


def test_state_grows_within_its_range_and_starts_again_with_each_request(quick):
    nodes = [node("Concat", "past x", "present", axis=1), node("Neg", "present")]
    inputs = {"x": (FLOAT, ["batch", "new"]), "past": (FLOAT, ["batch", "old"])}
    dims = {"batch": range(1, 4), "new": range(1, 5), "old": range(7)}
    network = model_of(nodes, inputs, "y present")
    sealed = Sealed(quick, *quick.seal(network, "cache", dims=dims, state={"present": "past"})).start()
    for batch in (2, 3):
        xs = [np.full((batch, new), new, np.float32) for new in (3, 1, 2, 1)]
        outputs = sealed.outputs([{"x": x} for x in xs])
        for count in (1, 2, 3):
            assert np.array_equal(next(outputs)["y"], -np.hstack(xs[:count]))
        with pytest.raises(grt.InputError, match=r"in record 4, the state has left its range.*one\Z"):
            next(outputs)
    assert "the TEE keeps past (float32 1..3x0..6) as state" in describe(sealed.manifest)


def test_branches_loops_and_suppression_follow_the_data(quick):
    doubling = [node("Add", "v v", "next"), node("Less", "next limit", "again")]
    nodes = [
        node("NonMaxSuppression", "boxes scores most overlap", "kept"),
        node("Less", "start limit", "small"),
        node(
            "If",
            "small",
            "chosen",
            then_branch=body([node("Neg", "scores", "a")], {}, {"a": FLOAT}),
            else_branch=body([node("Exp", "scores", "b")], {}, {"b": FLOAT}),
        ),
        helper.make_node(
            "Loop",
            ["", "small", "start"],
            ["doubled"],
            body=body(doubling, {"i": INT64, "on": BOOL, "v": FLOAT}, {"again": BOOL, "next": FLOAT}),
        ),
        node("Reshape", "scores pairs", "paired"),
    ]
    inputs = {"boxes": (FLOAT, [1, "n", 4]), "scores": (FLOAT, [1, 1, "n"]), "start": (FLOAT, [])}
    weights = {"most": [9], "overlap": np.float32([0.2]), "limit": np.float32(100), "pairs": [-1, 2]}
    network = model_of(nodes, inputs, "kept chosen doubled paired", **weights)
    sealed = Sealed(
        quick, *quick.seal(network, "detector", dims={"n": range(1, 33)}, bounds={"*": 5})
    ).start()

    def feeds(n, start):
        rng = np.random.default_rng(n)
        boxes, scores = rng.random((1, n, 4), np.float32), rng.random((1, 1, n), np.float32)
        return {"boxes": boxes, "scores": scores, "start": np.array(start, np.float32)}

    records = [feeds(2, 200), feeds(32, 4), feeds(10, 60)]
    for have, record in zip(sealed.outputs(records), records, strict=True):
        assert_same_outputs(have, oracle(network, record))
    with pytest.raises(grt.InputError, match=r"in record 1, .* bound of 5"):
        list(sealed.outputs([feeds(2, 3)]))
    with pytest.raises(grt.InputError, match="cannot take the sizes that follow from record 1"):
        list(sealed.outputs([feeds(3, 60)]))
    with pytest.raises(grt.InputError, match=r"dimension is 2 in input 'boxes' and 4 in input 'scores'"):
        sealed.requests([feeds(2, 60) | {"scores": np.ones((1, 1, 4))}])


def noisy(**attributes):
    nodes = [
        node("RandomNormalLike", "x", "noise", **attributes),
        node("Mul", "x w", "a"),
        node("Add", "a noise"),
    ]
    return model_of(nodes, {"x": (FLOAT, [2, 500])}, "y", w=np.ones(500, np.float32))


def test_random_numbers_differ_in_every_run_and_job_and_the_host_cannot_seed_them(quick):
    sealed, draws = Sealed(quick, *quick.seal(noisy(), "noisy")), []
    for _ in range(2):
        draws += [it["y"] for it in sealed.start().outputs([{"x": np.zeros((2, 500))}] * 2)]
    assert len({it.tobytes() for it in draws}) == 4 and all(0.7 < it.std() < 1.3 for it in draws)
    with pytest.raises(grt.TrustError, match="a sealed job takes no Run"):
        sealed.job.tee.invoke(commands.Run(0, 0, seed=(1, 0)), commands.Ran)
    with pytest.warns(UserWarning, match="seed of its own, which the host can read"):
        quick.owner.seal_model(noisy(seed=1.0), quick.folder / "seeded")


def test_stages_and_training_refuse_sizes_that_vary(world):
    path, staged = world.folder / "refused", finder()
    stages = [
        {"inputs": ["x", "z", "count", "index"], "outputs": ["y", "found"]},
        {"outputs": ["steps", "row"]},
    ]
    helper.set_model_props(staged, {plaintext.STAGES_KEY: json.dumps(stages)})
    with pytest.raises(grt.InputError, match="stages cannot have inputs or outputs with sizes that vary"):
        world.owner.seal_model(staged, path, dims={"n": range(1, 5)})
    weight = np.ones(1, np.float32)
    plain = model_of([node("Mul", "x w")], {"x": (FLOAT, ["batch", "n"])}, "y", w=weight)
    with pytest.raises(grt.InputError, match="training needs fixed shapes"):
        TrainingStep(plain, dims={"n": range(2, 5)}, also_train=["w"])
    nodes = [node("NonZero", "x", "at"), node("ReduceSum", "at", "sum"), node("Cast", "sum", "f", to=FLOAT)]
    counting = model_of(
        [*nodes, node("Mul", "x w", "a"), node("Add", "a f")], {"x": (FLOAT, [2, 3])}, "y", w=weight
    )
    with pytest.raises(grt.InputError, match="depends on the data"):
        world.owner.seal_step(TrainingStep(counting, also_train=["w"]), path)
    assert not path.exists()


def test_the_commands_take_ranges_bounds_and_records_of_their_own_shapes(world, monkeypatch):
    records = [feeds_of(3), feeds_of(6, count=5)]
    with Reader(world.folder, monkeypatch) as reader:
        reader.parties = ("owner", "alice")
        onnx.save(finder(), "finder.onnx")
        (world.folder / "alice.party").write_bytes(world.alice.public)
        for number, feeds in enumerate(records):
            np.savez(f"in{number}.npz", **feeds)
        reader.shell(f"""\
owner$ grt seal model finder.onnx --shape x=1..6x2 --bound 5 -o m.sealed
grt record m.sealed --server {world.recorder.url()} -o m.grt
grt job new --model m.sealed --recording m.grt --party alice.party --allow-unconfined --pad -o job.json
grt job show job.json > terms
each$ grt job challenge job.json -o NAME.nonce
grt job attest job.json --recording m.grt --challenge owner.nonce --challenge alice.nonce -o report
each$ grt job approve job.json --attestation report --recording m.grt -o NAME.ok
alice$ grt seal inputs job.json --record in0.npz --record in1.npz -o in
grt job run job.json --model m.sealed --approval owner.ok --approval alice.ok --request in -o out
alice$ grt job open job.json out -o out.npz""")
        with pytest.raises(grt.InputError, match="differ in shape; leave out --stacked"):
            reader.shell("alice$ grt job open job.json out --stacked -o stacked.npz")
        with pytest.raises(grt.InputError, match="--bound"):
            reader.shell("owner$ grt seal model finder.onnx --train --bound 5 -o step.sealed")
    wanted = {f"{k}.{n}": v for n, feeds in enumerate(records) for k, v in oracle(finder(), feeds).items()}
    assert_same_outputs(dict(np.load(world.folder / "out.npz")), wanted)
    terms = (world.folder / "terms").read_text()
    for phrase in (
        "alice gives x (float32 1..6x2)",
        "steps (int64 0..5) goes to alice",
        "axis 0 of x and axis 0 of z must be equal",
        "every record is padded",
        "THE TIME OF A RUN TELLS THE HOST",
    ):
        assert phrase in terms
