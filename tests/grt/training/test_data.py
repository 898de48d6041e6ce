"""Sealing data: in little memory, at the size that it came in, and to the same effect."""

import io
import tracemalloc
import zipfile

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import grt
from client_tee.protocol.example_layout import ExampleLayout
from grt.sealed import SealedData, SealedModel, new_training_manifest
from grt.training import Trainer, TrainingStep
from grt.training.readers.array_streams import npy_column, npz_columns
from grt_trust.errors import Malformed
from grt_trust.jobs.sealed_streams import ExampleCipher
from grt_trust.jobs.training_manifest import Storage, example_fields
from support.commands import Device
from support.training import load_examples, network, node, opened

seeded = settings(derandomize=True, deadline=None, max_examples=60)


@pytest.fixture(scope="module")
def pictures(world):
    """A sealed model of CIFAR-10's shape."""
    model = network([node("Flatten", "x", "a"), node("Gemm", "a w")], (4, 3, 32, 32), {"w": (3072, 10)})
    world.alice.seal_step(TrainingStep(model), world.folder / "pictures")
    return SealedModel(world.folder / "pictures")


def saved(folder, kind, x, y):
    if kind == "bin":
        np.hstack([y.astype("u1")[:, None], x.reshape(len(x), -1)]).tofile(folder / "data.bin")
        return folder / "data.bin"
    if kind == "npy":
        np.save(folder / "x.npy", x)
        return {"x": folder / "x.npy", "y": y}
    save = np.savez_compressed if kind == "compressed" else np.savez
    save(folder / "data.npz", x=np.asfortranarray(x) if kind == "fortran" else x, y=y)
    return folder / "data.npz"


def as_the_tee_sees(party, data, position):
    with data.frames() as read:
        read(position, frame := memoryview(bytearray(data.frame_size)))
    example = ExampleCipher(party._data_key(data.card)).open(position, frame)
    return list(map(bytes, ExampleLayout(data.card).fields(example)))


@pytest.mark.parametrize("kind", ["npz", "compressed", "fortran", "npy", "bin"])
def test_bytes_are_sealed_as_bytes_in_a_fraction_of_their_size(world, pictures, tmp_path, monkeypatch, kind):
    monkeypatch.setattr("grt.training.datasets._BLOCK_ELEMENTS", 1 << 16)
    monkeypatch.setattr("grt.training.readers.array_streams._PASS_SIZE", 1 << 20)
    x, y = np.resize(np.arange(251, dtype="u1"), (2000, 3, 32, 32)), np.arange(2000) % 10
    source = saved(tmp_path, kind, x, y)
    tracemalloc.start()
    world.bob.seal_data(pictures, [source], tmp_path / "sealed")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < x.nbytes / 3 and (tmp_path / "sealed").stat().st_size < 1.01 * x.nbytes
    pixels = x / np.float32(255) if kind == "bin" else x.astype("f4")
    for position in (0, 777, 1999):
        found = as_the_tee_sees(world.bob, SealedData(tmp_path / "sealed"), position)
        assert found == [pixels[position].tobytes(), y[position].tobytes()]


def test_sets_of_different_types_train_to_the_bits_of_float32(venture, checkpoint):
    rng = np.random.default_rng(0)
    examples = [
        {"x": rng.uniform(0, 9, (9, 4)).astype(x), "labels": rng.integers(0, 3, 9).astype(y)}
        for x, y in (("u1", "u1"), (">f2", "i8"), ("f8", "i4"))
    ]
    data = [
        venture.seal(party, it, f"typed-{party.name}")
        for party, it in zip(venture.parties, examples, strict=True)
    ]
    assert [each.frame_size - 16 for each in data] == [4 + 1, 8 + 8, 16 + 4]
    options = {"allow_unconfined": True, "home": venture.host}
    manifest = new_training_manifest(venture.model, venture.recording, data, venture.PLAN, ["bob"], **options)
    result = venture.train(manifest, checkpoint, data=data)[1]["bob"]
    wide = [{"x": it["x"].astype("f4"), "labels": it["labels"].astype("i8")} for it in examples]
    with Trainer(venture.step, wide, venture.PLAN, recording=venture.recording, home=venture.host) as plain:
        list(plain.run())
        assert opened(venture.bob, manifest, result).model == plain.model()


def test_files_of_several_kinds_make_one_set(world, pictures, tmp_path):
    x, y = np.full((1, 3, 32, 32), 200, "u1"), np.array([3])
    for sources, stored in (
        ([{"x": x, "y": y}, {"x": -x.astype("i1"), "y": y}], (Storage("x", "int16"),)),
        ([saved(tmp_path, "bin", x, y), {"x": x, "y": y}], ()),
    ):
        assert world.bob.seal_data(pictures, sources, tmp_path / "sealed").stored == stored
        for position, source in enumerate(sources):
            expected = [each.tobytes() for each in load_examples(source, example_fields(pictures.card), 10)]
            assert as_the_tee_sees(world.bob, SealedData(tmp_path / "sealed"), position) == expected


def test_the_command_takes_npy_files_by_name_and_leaves_nothing_of_a_bad_set(world, tmp_path):
    bob, seal = Device(tmp_path), ("seal", "data", "--model", world.folder / "model.sealed", "-o", "sealed")
    bob.home = world.folder / "bob"
    np.save(tmp_path / "x.npy", np.ones((5, 4), "u1"))
    np.save(tmp_path / "y.npy", [0, 1, 2, 0, 3])
    assert "labels from 0 to 3" in bob.refusal(2, *seal, "x=x.npy", "y=y.npy")
    np.save(tmp_path / "y.npy", [0, 1, 2, 0, 1])
    assert bob.report(*seal, "x=x.npy", f"y={tmp_path / 'y.npy'}")["examples"] == 5


@pytest.mark.parametrize(
    "storage", [Storage("x", "float64"), Storage("x", "O"), Storage("labels", "uint8", 2)]
)
def test_a_card_cannot_ask_for_a_conversion_that_loses_values(world, storage):
    with pytest.raises(Malformed, match="stored in a type"):
        ExampleLayout(msgspec.structs.replace(world.data[0].card, stored=(storage,)))


@seeded
@given(
    arrays.arrays(arrays.integer_dtypes() | arrays.boolean_dtypes(), arrays.array_shapes(max_dims=4)),
    st.sampled_from("CF"),
    st.integers(1, 7),
)
def test_blocks_add_up_to_what_numpy_saved(tmp_path_factory, array, order, count):
    folder, array = tmp_path_factory.getbasetemp(), np.asarray(array, order=order)
    np.save(folder / "it.npy", array)
    np.savez_compressed(folder / "it.npz", x=array)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("grt.training.readers.array_streams._PASS_SIZE", 64)
        for column in (npy_column(str(folder / "it.npy")), npz_columns(str(folder / "it.npz"))["x"]):
            np.testing.assert_array_equal(np.concatenate(list(column.blocks(count))), array)


@seeded
@given(st.data())
def test_a_damaged_archive_is_refused_or_gives_the_right_examples(world, tmp_path_factory, data):
    path, examples = tmp_path_factory.getbasetemp() / "damaged.npz", world.examples[1]
    np.savez(whole := io.BytesIO(), **examples)
    spoilt, at = bytearray(whole.getvalue()), data.draw(st.integers(0, whole.tell() - 1))
    spoilt[at] ^= 1 << data.draw(st.integers(0, 7))
    path.write_bytes(spoilt)
    try:
        x, labels = load_examples(path, world.step.fields, 3)
    except grt.InputError:
        return
    assert (x.tolist(), labels.tolist()) == (examples["x"].tolist(), examples["labels"].tolist())


def test_an_array_that_is_shorter_than_its_header_says_is_refused(world, tmp_path):
    with zipfile.ZipFile(tmp_path / "short.npz", "w") as archive:
        for name, array in world.examples[1].items():
            np.save(member := io.BytesIO(), array)
            archive.writestr(f"{name}.npy", member.getvalue()[:-16])
    with pytest.raises(grt.InputError, match="is damaged"):
        world.bob.seal_data(world.model, [tmp_path / "short.npz"], tmp_path / "sealed")
    assert not (tmp_path / "sealed").exists()
