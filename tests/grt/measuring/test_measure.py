"""`grt measure` works out from wheels what an installed TEE attests, or refuses."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.metadata import distribution
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import grt_trust
from grt import engine_build
from grt.errors import InputError
from grt.measuring import wheels
from grt.measuring.expected import work_out
from grt.measuring.wheels import open_wheel
from grt_trust.boot.measurement import PACKAGES, measure
from support.commands import Device

SOURCE = Path(grt_trust.__file__).parents[1]
ROOT = Path(__file__).parents[3]
ANY = "Tag: py3-none-any\n"
MEASUREMENT_PY = "grt_trust/boot/measurement.py"


def pack(path, members, project="grt-0.1.0", tags=ANY, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in (members | {f"{project}.dist-info/WHEEL": tags}).items():
            archive.writestr(name, content)
    return path


def repack(folder, project, change=lambda content: content):
    """Returns a wheel with the files of an installed library."""
    installed = distribution(project)
    files = [file for file in installed.files if not str(file).startswith("..") and file.name != "WHEEL"]
    members = {str(file): change(file.read_binary()) for file in files if file.suffix != ".pyc"}
    name = f"{project}-{installed.version}"
    tags = installed.read_text("WHEEL")
    return pack(folder / f"{name}-{re.search('Tag: (.*)', tags)[1]}.whl", members, name, tags)


def measured(*paths, python=None, libraries=(), instruction_sets=()):
    results, _ = work_out(paths, python, libraries, instruction_sets)
    return {result.engine: result.code for result in results}


@pytest.fixture(scope="module")
def members():
    packages = {*PACKAGES["device"], *PACKAGES["recorder"]}
    paths = [
        SOURCE / "grt/engine_build.py",
        *(p for each in packages for p in (SOURCE / each).rglob("*.[pch]*")),
    ]
    return {str(path.relative_to(SOURCE)): path.read_bytes() for path in paths if path.suffix != ".pyc"}


@pytest.fixture(scope="module")
def wheel(members, tmp_path_factory):
    return pack(tmp_path_factory.mktemp("wheel") / "grt.whl", members)


@pytest.fixture(scope="module")
def attested(tmp_path_factory):
    """A device with a report of its TEE in report.json."""
    device = Device(tmp_path_factory.mktemp("attested"))
    return device, device.report("attest", "--nonce", "fresh", "--engine", "cpu", "-o", "report.json")


def test_wheels_measure_as_what_is_installed_from_them(wheel, tmp_path):
    other = pack(tmp_path / "other.whl", {"rich/__init__.py": ""}, "rich-1")
    libraries = [repack(tmp_path, project) for project in ("cffi", "msgspec", "attrs", "typing_extensions")]
    results, notes = work_out([other, *libraries, wheel], None, [], [])
    cpu, numpy, cuda, recorder = results
    assert [each.code.measurement for each in (numpy, cuda, cpu)] == engine_build.measurements()
    assert recorder.code == measure("recorder")
    origins = [cpu.origins[name] for name in ("grt", "cffi", "numpy", "engine")]
    assert origins[:3] == ["grt.whl", libraries[0].name, "this installation"] and "built here" in origins[3]
    assert notes == ["these wheels are no part of a measurement: rich"]


def test_a_report_lists_its_parts_and_is_compared_with_wheels(attested, wheel, members, tmp_path):
    device, report = attested
    (expected,) = device.report("measure", wheel, "--compare", "report.json")["measurements"]
    assert expected["measurement"] == report["measurement"]
    assert [part | {"origin": ""} for part in expected["parts"]] == [
        p | {"origin": ""} for p in report["parts"]
    ]
    assert {"boot", "grt", "engine", "python", "numpy"} < {part["name"] for part in report["parts"]}
    changed = pack(tmp_path / "grt.whl", members | {"replayer/verify.py": b""})
    library = repack(tmp_path, "msgspec", lambda content: content + b"\n")
    line = device.refusal(3, "measure", changed, library, "--compare", "report.json")
    assert "differs in grt (" in line and "; msgspec (" in line and line.count("expected") == 2


def test_a_report_whose_parts_were_edited_is_refused(attested):
    device, report = attested
    assert f"{report['parts'][-1]['digest']} zstandard" in device.run(
        *["attest", "--verify", "report.json", "--nonce", "fresh"]
    )
    (device.folder / "edited.json").write_text(json.dumps(report | {"parts": report["parts"][1:]}))
    assert "its parts differs" in device.refusal(
        3, *["attest", "--verify", "edited.json", "--nonce", "fresh"]
    )


@pytest.mark.parametrize(
    ("edit", "code", "words"),
    [
        ({"measurement": "0" * 64}, 3, "was altered"),
        ({"measurement": "0" * 64, "parts": []}, 3, "lists no parts"),
        ({"engine": "other"}, 2, "no TEE with the report's engine"),
        ({"parts": 7}, 2, "not a report"),
    ],
)
@pytest.mark.slow
def test_a_report_that_cannot_be_compared_is_refused(attested, edit, code, words):
    device, report = attested
    (device.folder / "other.json").write_text(json.dumps(report | edit), encoding="utf-16")
    assert words in device.refusal(code, "measure", "--compare", "other.json")


def test_its_output_can_be_endorsed(attested):
    device, report = attested
    measurements = device.run("measure", "--quiet").split()
    assert report["measurement"] in measurements and measure("recorder").measurement in measurements
    assert json.loads(device.run("trust", "endorse", *measurements))["measurements"] == measurements


def test_a_program_with_a_library_of_its_own_still_has_its_tee_endorsed(device):
    (device.folder / "ml_dtypes.py").touch()
    (device.folder / "program.py").write_text("import grt.cli\ngrt.cli.main()")
    device.program = (sys.executable, "program.py")
    assert device.report("attest", "--engine", "numpy")["endorsed"]


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        (MEASUREMENT_PY, b"SCHEME = 2", b"SCHEME = 3"),
        (MEASUREMENT_PY, b"SCHEME = 2", b""),
        (MEASUREMENT_PY, b"SCHEME = 2", b"SCHEME = ("),
        ("grt_trust/boot/measured_files.py", b'"numpy"', b'"numpy", "scipy"'),
    ],
)
def test_a_wheel_that_measures_in_another_way_is_refused(members, tmp_path, name, old, new):
    with pytest.raises(InputError, match="measures itself in another way"):
        measured(pack(tmp_path / "grt.whl", members | {name: members[name].replace(old, new)}))


def test_a_wheel_is_measured_without_being_run(members, tmp_path):
    trap = members[MEASUREMENT_PY] + b"open(%a, 'w')\n" % str(tmp_path / "ran")
    code = measured(pack(tmp_path / "grt.whl", members | {MEASUREMENT_PY: trap}))["numpy"]
    assert code.boot != measure("device").boot and code.main == measure("device").main
    assert not (tmp_path / "ran").exists()


def test_an_engine_that_is_built_with_other_flags_must_be_given(members, tmp_path):
    name = "grt/engine_build.py"
    path = pack(tmp_path / "grt.whl", members | {name: members[name].replace(b"-O2", b"-O3")})
    results, (note,) = work_out([path], None, [], [])
    assert "other flags" in note and "cpu" not in [result.engine for result in results]
    with pytest.raises(InputError, match="other flags"):
        measured(path, instruction_sets=["generic"])
    library = engine_build.build_library()
    assert measured(path, libraries=[library])["cpu"] == measure("device", library.read_bytes())


def test_wrong_wheels_and_options_are_refused(wheel, members, tmp_path):
    def library(name, members, tags=ANY):
        return pack(tmp_path / name, members, "msgspec-1", tags)

    (tmp_path / "text").write_text("no archive")
    zipfile.ZipFile(tmp_path / "empty", "w").close()
    (tmp_path / "cut").write_bytes(wheel.read_bytes()[:-40])
    honest = {"msgspec/__init__.py": "", f"msgspec/_core{EXTENSION_SUFFIXES[0]}": ""}
    without_replayer = {name: data for name, data in members.items() if not name.startswith("replayer/")}
    cases = {
        "cannot read the wheel": [tmp_path / "missing"],
        "is a folder": [tmp_path],
        "or a device": [Path(os.devnull)],
        "not a zip file": [tmp_path / "text"],
        "not a usable wheel": [tmp_path / "cut"],
        r"0 \.dist-info folders": [tmp_path / "empty"],
        "measures itself in another way": [pack(tmp_path / "0.1", {"trust/measurement.py": ""})],
        "lacks the package replayer": [pack(tmp_path / "partial", without_replayer)],
        "none of these wheels is grt's": [library("alone", honest)],
        "two wheels of grt": [wheel, wheel],
        "lacks the module msgspec": [wheel, library("hollow", {})],
        "not a plain path": [wheel, library("upward", honest | {"msgspec/../x.py": ""})],
        "is repeated": [wheel, library("twice", honest | {"msgspec-1.data/purelib/msgspec/__init__.py": ""})],
        "mac' is not built for": [wheel, library("mac", honest, "Tag: cp311-cp311-macosx_11_0_x86_64\n")],
        "old' is not built for": [
            wheel,
            library("old", {"msgspec/_core.cpython-38-x86_64-linux-gnu.so": ""}),
        ],
    }
    for words, paths in cases.items():
        with pytest.raises(InputError, match=words):
            measured(*paths)
    options = {
        "no instruction set 'avx3'": {"instruction_sets": ["avx3"]},
        "not a shared library": {"libraries": [tmp_path / "text"]},
        "cannot run": {"python": str(tmp_path / "text")},
        "cannot measure itself": {"python": "true"},
    }
    for words, option in options.items():
        with pytest.raises(InputError, match=words):
            measured(**option)


@pytest.mark.parametrize(
    ("limit", "words"),
    [
        ("MAX_UNPACKED_SIZE", "unpacks to more"),
        ("MAX_TEXT_SIZE", "unpacks to more"),
        ("MAX_DIRECTORY_SIZE", "list"),
    ],
)
def test_a_bomb_is_refused_before_it_is_unpacked(tmp_path, monkeypatch, limit, words):
    def part(method):
        members = {f"idna/module_{number}.py": bytes(1000) for number in range(200)}
        with open_wheel(pack(tmp_path / "bomb", members, "idna-1", ANY * 1000, method)) as bomb:
            return bomb.library_part(EXTENSION_SUFFIXES[0])

    assert part(zipfile.ZIP_DEFLATED) == part(zipfile.ZIP_STORED)
    with pytest.raises(InputError, match="another method than deflate"):
        part(zipfile.ZIP_BZIP2)
    monkeypatch.setattr(wheels, limit, 10_000)
    with pytest.raises(InputError, match=words):
        part(zipfile.ZIP_DEFLATED)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(changes=st.lists(st.tuples(st.integers(0, 400), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_damaged_wheel_gives_its_part_or_an_error(tmp_path_factory, changes):
    path = tmp_path_factory.getbasetemp() / "damaged.whl"
    pack(path, {"idna/__init__.py": "text " * 20}, "idna-1", method=zipfile.ZIP_DEFLATED)
    data = bytearray(path.read_bytes())
    with open_wheel(path) as intact:
        honest = intact.library_part(EXTENSION_SUFFIXES[0])
    for place, value in changes:
        data[place % len(data)] = value
    path.write_bytes(data)
    with contextlib.suppress(InputError), open_wheel(path) as damaged:
        assert damaged.library_part(EXTENSION_SUFFIXES[0]) == honest


def pip(*words):
    command = [sys.executable, "-m", "pip", *map(str, words), "-q", "--no-deps", "--retries=0"]
    return subprocess.run(command, capture_output=True, text=True)


def flip_a_letter(path):
    """Changes one byte, and keeps the file's size and mtime."""
    before = path.stat()
    path.write_bytes(path.read_bytes().replace(b" the ", b" The ", 1))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.slow
def test_the_built_wheel_measures_as_each_of_its_installations_attests(tmp_path):
    if pip("wheel", "-w", tmp_path, ROOT).returncode:
        pytest.skip("pip cannot download the backend that builds the wheel")
    (wheel,) = tmp_path.glob("grt-*.whl")
    numpy, outsider = repack(tmp_path, "numpy"), Device(tmp_path / "outsider")
    expected = outsider.report("measure", wheel, numpy)["measurements"][0]
    assert expected["engine"] == "cpu"
    for name, venv_option, pip_option in (
        ("a", "--symlinks", "--compile"),
        ("b c/ä", "--copies", "--no-compile"),
    ):
        venv = tmp_path / name / "venv"
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv_option, venv], check=True)
        python = venv / "bin/python"
        done = pip("--python", python, "install", pip_option, wheel, *([numpy] if name != "a" else []))
        assert done.returncode == 0, done.stderr
        if name == "a":
            assert "lacks cffi" in outsider.refusal(2, "measure", wheel, "--python", python)
        (site,) = venv.glob("lib/*/site-packages")
        (site / "others.pth").write_text(str(distribution("numpy").locate_file("")))
        device = Device(venv.parent)
        device.program = (python, "-P", "-m", "grt")
        # With a cache of its own, the second builds its engine again, in another folder.
        own_cache = {"XDG_CACHE_HOME": str(venv / "cache")} if name != "a" else {}
        report = json.loads(device.attempt("attest", "--engine", "cpu", **own_cache).stdout)
        assert report["measurement"] == expected["measurement"]

    # A copy of the standard library stands in for the real one, which a test must not change.
    standard = Path(sysconfig.get_path("stdlib"))
    left_out = shutil.ignore_patterns("site-packages", "test", "config-*", "*.opt-?.pyc")
    copy = shutil.copytree(standard, tmp_path / "python" / sys.platlibdir / standard.name, ignore=left_out)
    environment = own_cache | {"PYTHONHOME": str(tmp_path / "python")}
    for changed, differing in (
        (None, []),
        (copy / "ssl.py", ["python"]),
        (site / "numpy/__init__.py", ["numpy", "python"]),
    ):
        if changed:
            flip_a_letter(changed)
        report = json.loads(device.attempt("attest", "--engine", "cpu", **environment).stdout)
        pairs = zip(report["parts"], expected["parts"], strict=True)
        assert [part["name"] for part, wanted in pairs if part["digest"] != wanted["digest"]] == differing
        assert (report["measurement"] == expected["measurement"]) == (not changed)
