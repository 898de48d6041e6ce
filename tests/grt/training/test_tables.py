"""Tables and folders of images as training data: as people save them, and with the same classes for all."""

import csv
import io
import json
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import grt
from grt.sealed import SealedData, new_training_manifest
from grt.training import DataFile, Trainer
from grt.training.datasets import Dataset
from grt.training.readers.examples import ExampleKind
from grt_trust.jobs.manifest import NamedTensor

LABELS = NamedTensor("labels", "int64", ())
KIND = ExampleKind([NamedTensor("x", "float32", (2,)), LABELS], 3)
CLEAN = "length,mass,species\n5.5,1400.25,owl\n-3,12,cat\n0.125,7,dog\n"
EXAMPLES = [[[5.5, 1400.25], [-3, 12], [0.125, 7]], [2, 0, 1]]


@pytest.fixture
def saved(tmp_path):
    def save(content, name="data.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return DataFile(tmp_path / name, **options)

    return save


def read(source, kind=KIND):
    return [array.tolist() for array in Dataset([source], kind).load()]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ";").replace(".", ",").replace("1400", "1.400"),
        CLEAN.replace("5.5,1400.25", '"5,5","1400,25"').replace("0.125", '"0,125"'),
        CLEAN.replace("1400.25", '"1,400.25"'),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r"),
        CLEAN.upper().replace(",", " , "),
        CLEAN.replace("\n", "\n,,\n\n"),
        "Animals, 2024\n\n" + CLEAN,
        "Animals;;\n;;\n" + CLEAN.replace(",", ";"),
        "sep=|\n" + CLEAN.replace(",", "|"),
        ",length,mass,species,\n0,5.5,1400.25,owl,\n1,-3,12,cat,\n2,0.125,7,dog,\n",
        "Unnamed: 0,length,mass,species\n0,5.5,1400.25,owl\n1,-3,12,cat\n2,0.125,7,dog\n",
        "Label,length,mass\n2,5.5,1400.25\n0.0,-3,12\n1,0.125,7\n",
    ],
)
def test_a_spreadsheets_file_gives_the_clean_set(saved, content):
    assert read(saved(content)) == EXAMPLES


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Animals\n\n" + CLEAN.replace("-3", "n/a"), "row 5 of .*'length' holds 'n/a'"),
        (CLEAN.replace(",12,", ",,"), "row 3 of .*'mass' has no value"),
        (CLEAN.replace("-3", "1e99"), "row 3 of .*no number of float32"),
        (CLEAN.replace("-3", "-3,5"), "row 3 of .* has 4 cells"),
        (CLEAN.replace("-3", '"-3,5"'), "row 3 of .*decimal mark is '.'"),
        (CLEAN.replace("cat", '"cat'), "row 3 of .*quote"),
        (CLEAN.replace("cat", ""), "row 3 of .*in 'species', the label is empty"),
        (CLEAN.replace("cat", "1"), "row 4 of .*'dog' is a name, and others are numbers"),
        (CLEAN.replace("cat", "chat é").encode("cp1252"), "row 3 of .*not UTF-8.*'CSV UTF-8'"),
        (CLEAN.replace("owl", '"barn\nowl"').replace("cat", "é").encode("cp1252"), "row 3 of .*not UTF-8"),
        (CLEAN.encode("utf-16-le"), "row 1 of .*not UTF-8"),
        (CLEAN.encode("utf-16")[:-1], "in the middle of a character"),
        (CLEAN.replace("cat", "#N/A"), "row 3 of .*stands for a missing one"),
        (CLEAN + "1,2,fox\n", "row 5 of .*one more than the model's 3 classes"),
        (CLEAN.replace("dog", "cat"), "only the classes 'cat', 'owl' .*--classes"),
        (CLEAN.replace("mass", "LENGTH"), "two columns named 'length'"),
        ('a,b,label\n"1,400",2,0\n', "row 2 of .*decimals or thousands"),
        ("a,b,label\n1,2,3\n", "row 2 of .*from 0 to 2"),
        ("1,2,0\n3,4,1\n", "row 1 of .*add a header"),
        ("a,b,label\n", "holds no examples"),
        ("", "is empty"),
    ],
)
def test_a_faulty_table_is_refused_by_its_row(saved, content, message):
    with pytest.raises(grt.InputError, match=message):
        read(saved(content))


def test_options_choose_the_columns_the_classes_and_the_decimal_mark(saved):
    options = {"label": "Kind", "features": "b, a", "classes": ["Owl", "dog", "cat"], "decimal": ","}
    source = saved('kind,id,a,b\ncat,x,"1,400",2\n-100,y,3,4\nowl,z,5,6\n', **options)
    assert read(source) == [[[2, np.float32(1.4)], [4, 3], [6, 5]], [2, -100, 0]]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(st.tuples(*[st.floats(width=32, allow_nan=False, allow_infinity=False)] * 2), min_size=1),
    st.sampled_from(",;\t|"),
    st.sampled_from(".,"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from([[], ["Weights"], ["Weights, by day; 2024"]]),
)
def test_any_dialect_gives_the_numbers_that_were_written(
    tmp_path_factory, rows, delimiter, mark, quoting, title
):
    path, rows = tmp_path_factory.getbasetemp() / "any.csv", [*rows, (0.5, 0)]
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=quoting)
    writer.writerows([title, ["a", "b", "label"]])
    writer.writerows([*(repr(value).replace(".", mark) for value in row), 1] for row in rows)
    path.write_text(text.getvalue(), "utf-8-sig", newline="")
    assert read(path) == [list(map(list, rows)), [1] * len(rows)]


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.sampled_from(["csv", "jsonl"]), st.integers(0, 60), st.text(',;"\n\r\t\0{}[]:.-e1 é', max_size=6))
def test_a_damaged_table_raises_only_input_errors(tmp_path_factory, suffix, at, insert):
    whole = CLEAN if suffix == "csv" else '{"x": [1, 2], "label": 0}\n' * 3
    path = tmp_path_factory.getbasetemp() / f"damaged.{suffix}"
    path.write_bytes((whole[:at] + insert + whole[at + 1 :]).encode())
    try:
        x, labels = read(path)
    except grt.InputError as error:
        assert "\n" not in str(error)
    else:
        assert np.isfinite(x).all() and set(labels) <= {0, 1, 2}


def test_json_lines_and_parquet_give_the_same_set(saved, tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    flat = [{"A": a, "B": b, "Label": label} for (a, b), label in zip(*EXAMPLES, strict=True)]
    nested = [{"id": "a", "x": x, "label": label} for x, label in zip(*EXAMPLES, strict=True)]
    for rows in (flat, nested):
        parquet.write_table(
            pyarrow.Table.from_pylist(rows), path := tmp_path / "it.parquet", row_group_size=2
        )
        assert read(path) == read(saved("\n\n".join(map(json.dumps, rows)), "it.jsonl")) == EXAMPLES
    with pytest.raises(grt.InputError, match="is damaged"):
        read(saved(path.read_bytes()[:-9], "cut.parquet"))


def test_nested_lists_must_have_the_models_order_of_axes(saved):
    x = np.arange(24).reshape(3, 2, 4)

    def row(values):
        return saved(json.dumps({"x": values.tolist(), "label": 0}), "it.jsonl")

    assert read(row(x), pictures()) == read(row(x.ravel()), pictures()) == [[x.tolist()], [0]]
    with pytest.raises(grt.InputError, match=r"line 1 of .*'x' is 2x4x3, and the model needs 3x2x4"):
        read(row(x.transpose(1, 2, 0)), pictures())


def test_binary_targets_are_names_or_lie_from_0_to_1(saved):
    kind = ExampleKind([KIND.fields[0], NamedTensor("targets", "float32", (1,))], 0, "binary-cross-entropy")
    assert read(saved("a,b,y\n1,2,Yes\n1,2,no\n"), kind)[1] == [[1], [0]]
    assert read(saved("a,b,y\n1,2,TRUE\n1,2,0.25\n"), kind)[1] == [[1], [0.25]]
    for source in (saved("a,b,y\n1,2,-1\n"), {"x": [[1, 2]], "y": [2]}):
        with pytest.raises(grt.InputError, match="needs them from 0 to 1"):
            read(source, kind)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_a_table_is_streamed(saved, monkeypatch, suffix):
    monkeypatch.setattr("grt.training.datasets._BLOCK_ELEMENTS", 1 << 12)
    note = "n" * 2000
    line = f"1,2,{note},0\n" if suffix == "csv" else json.dumps({"a": 1, "b": 2, "c": note, "y": 0}) + "\n"
    source = saved("a,b,c,y\n" * (suffix == "csv") + line * 8000, f"big.{suffix}", features="a,b")
    tracemalloc.start()
    count = sum(len(mask) for _, mask in Dataset([source], KIND, 0.1).blocks())
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 8000 and peak < source.path.stat().st_size / 4


@pytest.mark.parametrize(
    ("second", "classes", "message"),
    [
        ("a,b,c,d,label\n1,2,3,4,owl\n", "owl,dog,cat", "name or order the classes differently"),
        ("a,b,c,d,label\n1,2,3,4,owl\n1,2,3,4,cat\n1,2,3,4,fox\n", "", "name or order the classes"),
        ("b,a,c,d,label\n1,2,3,4,0\n", "", "columns in different orders"),
        ("A,B,C,D,Label\n1,2,3,4,OWL\n", "Cat,Dog,Owl", None),
        ("e,f,g,h,y\n1,2,3,4,2\n", "", None),
    ],
)
def test_parties_who_number_things_differently_get_no_job(world, saved, tmp_path, second, classes, message):
    first = saved("a,b,c,d,label\n1,2,3,4,owl\n1,2,3,4,cat\n1,2,3,4,dog\n", "first.csv")
    sources, paths = [first, saved(second, classes=classes)], [tmp_path / "alice", tmp_path / "bob"]
    for party, source, path in zip(world.parties, sources, paths, strict=False):
        party.seal_data(world.model, [source], path)
        assert b"owl" not in path.read_bytes()
    job = world.model, world.recording, list(map(SealedData, paths)), world.PLAN, ["bob"]
    if message is None:
        manifest = new_training_manifest(*job, allow_unconfined=True, home=world.host)
        assert len(json.loads(manifest)["data"]) == 2
        return
    with pytest.raises(grt.InputError, match=f"alice's data and bob's data .*{message}"):
        new_training_manifest(*job, allow_unconfined=True, home=world.host)
    with pytest.raises(grt.InputError, match=f"data set 1 and data set 2 .*{message}"):
        Trainer(world.step, sources, world.PLAN, home=world.host)


def test_a_partys_files_share_their_classes_and_their_order_of_columns(saved):
    files = [saved("a,b,y\n1,2,owl\n1,2,dog\n", "one.csv"), saved("a,b,y\n1,2,cat\n", "two.csv")]
    assert Dataset(files, KIND).load()[1].tolist() == [2, 1, 0]
    with pytest.raises(grt.InputError, match="columns in different orders"):
        Dataset([files[0], saved("b,a,y\n1,2,cat\n")], KIND)


def pictures(shape=(3, 2, 4)):
    return ExampleKind([NamedTensor("x", "float32", shape), LABELS], 3)


@pytest.fixture
def album(tmp_path):
    image = pytest.importorskip("PIL.Image")
    for name, picture in {
        "Owl/deep/b.PNG": image.new("RGB", (40, 30), (255, 0, 51)),
        "cat/a.png": image.new("RGBA", (3, 3), (0, 0, 0, 0)),
        "dog/c.tif": image.fromarray(np.full((5, 5), 51 << 8, np.uint16)),
    }.items():
        (path := tmp_path / "album" / name).parent.mkdir(parents=True)
        picture.save(path)
    for name in (".DS_Store", "cat/._a.png", "cat/notes.txt"):
        (tmp_path / "album" / name).write_text("no image")
    return tmp_path / "album"


def test_a_folder_gives_resized_images_and_says_what_it_leaves_out(album):
    data = Dataset([album], pictures())
    x, labels = data.load()
    colours = np.float32([[1, 1, 1], [0.2, 0.2, 0.2], [1, 0, 0.2]])
    np.testing.assert_array_equal(x, np.broadcast_to(colours[..., None, None], (3, 3, 2, 4)))
    assert labels.tolist() == [0, 1, 2] and data.narrow_storage()[0].dtype == "uint8"
    assert data.tally("left_out") == 1 and "notes.txt" in "".join(data.notes())
    np.testing.assert_array_equal(read(album, pictures((2, 4, 3)))[0], x.transpose(0, 2, 3, 1))


def test_a_photograph_is_turned_as_its_camera_says(album):
    image = pytest.importorskip("PIL.Image")
    (exif := image.Exif())[0x0112] = 6  # a quarter turn to the right
    image.fromarray(np.uint8([[0, 255]])).save(album / "cat/a.png", exif=exif)
    assert read(album, pictures((1, 2, 1)))[0][0] == [[[0], [1]]]


def test_a_faulty_folder_is_refused(album):
    with pytest.raises(grt.InputError, match="a folder of images for each class"):
        read(album / "cat", pictures())
    with pytest.raises(grt.InputError, match="1 or 3 channels"):
        read(album)
    (album / "dog/cut.png").write_bytes((album / "Owl/deep/b.PNG").read_bytes()[:60])
    with pytest.raises(grt.InputError, match=r"cannot read the image .*cut\.png"):
        read(album, pictures())
    (album / "dog/loop").symlink_to(album / "dog")
    with pytest.raises(grt.InputError, match="remove the link"):
        read(album, pictures())


def test_a_missing_extra_is_named(saved, album, monkeypatch):
    for library in ("pyarrow", "PIL"):
        monkeypatch.setitem(sys.modules, library, None)
    for source in (saved("", "it.parquet"), album):
        with pytest.raises(grt.InputError, match=r"install grt\[data\]"):
            read(source, pictures())
