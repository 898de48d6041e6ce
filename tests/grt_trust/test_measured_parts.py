"""The interpreter and the libraries are measured by their bytes, wherever they lie, and cheaply."""

import compileall
import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from grt_trust.attestation.appraisal import examine
from grt_trust.boot import file_digests, measured_files
from grt_trust.boot.certificates import Role
from grt_trust.boot.file_digests import hash_sets
from grt_trust.boot.measured_files import LIBRARIES, modules_of
from grt_trust.boot.measurement import PACKAGES, RELEASE_FILE, SCHEME, Part, combine, measure
from grt_trust.errors import Malformed, Refused
from grt_trust.identity import DeviceIdentity
from grt_trust.signed_file import signer_chain
from grt_trust.signed_report import REPORT
from support.parties import booted

LIBRARY = {
    "ml_dtypes/__init__.py": b"first",
    "ml_dtypes/inner/_fast.abi3.so": b"second",
    "ml_dtypes.libs/libblas-1f.so.5.0": b"third",
    "ml_dtypes-1.2.dist-info/RECORD": b"",
}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache, which takes even files that were written just now."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(file_digests, "_SHARED_MEMORY", str(tmp_path / "shm"))
    monkeypatch.setattr(file_digests, "_SETTLING_NS", -1)
    return tmp_path / "cache/grt/digests"


@pytest.fixture
def reads(monkeypatch):
    """The paths that `hash_sets` has read."""
    paths, real = [], file_digests.hash_file
    monkeypatch.setattr(file_digests, "hash_file", lambda path: paths.append(path) or real(path))
    return paths


@pytest.fixture
def files(tmp_path):
    return {name: str(write(tmp_path, {name: name.encode()}) / name) for name in ("a.py", "b.so")}


@pytest.fixture
def measure_in(monkeypatch):
    """Measures the device, with the ml_dtypes of another site-packages."""
    real = measured_files.find_spec

    def measure_with(site):
        spec = importlib.util.spec_from_file_location("ml_dtypes", site / "ml_dtypes/__init__.py")
        monkeypatch.setattr(
            measured_files, "find_spec", lambda name: spec if name == spec.name else real(name)
        )
        return measure("device")

    return measure_with


def write(folder, contents):
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def in_python(code, *arguments):
    return subprocess.check_output(
        [sys.executable, "-P", "-c", code, *map(str, arguments)], text=True
    ).split()


def test_the_hashes_are_as_the_manual_says_for_this_scheme():
    """If this fails, change SCHEME too, or an older `grt measure` gives wrong values for this release."""
    source = {"grt_trust/boot/b.py": b"1" * 64, "replayer/z.py": b"2" * 64, RELEASE_FILE: b"3" * 64}
    runtime = [Part("python", "3.11.7", "a" * 64), Part("numpy", "", "b" * 64)]
    code = combine("device", source, b'VERSION = "1.2"\n', b"library", runtime)
    rest = hashlib.sha512(b"grt_trust/release.py\0" + b"3" * 64 + b"replayer/z.py\0" + b"2" * 64).digest()
    lines = (
        f"grt 1.2 {hashlib.sha256(rest).hexdigest()}\nengine  {hashlib.sha256(b'library').hexdigest()}\n"
        f"numpy  {'b' * 64}\npython 3.11.7 {'a' * 64}\n"
    )
    assert SCHEME == 2
    assert code.boot == hashlib.sha512(b"grt_trust/boot/b.py\0" + b"1" * 64).digest()
    assert code.main == hashlib.sha512(lines.encode()).digest()


@pytest.mark.parametrize(
    "change",
    [
        {"ml_dtypes/__init__.py": b"First"},
        {"ml_dtypes/inner/_fast.abi3.so": b"secone"},
        {"ml_dtypes.libs/libblas-1f.so.5.0": b"thirt"},
        {"ml_dtypes/added.py": b""},
        {"ml_dtypes/without_source.pyc": b""},
    ],
    ids=str,
)
def test_one_changed_byte_of_a_library_changes_its_part_alone(tmp_path, measure_in, change):
    before = measure_in(write(tmp_path, LIBRARY))
    assert measure_in(tmp_path) == before
    after = measure_in(write(tmp_path, change))
    assert [part[:2] for part in set(after.proved_parts) - set(before.proved_parts)] == [("ml_dtypes", "1.2")]
    assert after.measurement != before.measurement


def test_the_place_the_installer_and_other_packages_do_not_count(tmp_path, measure_in):
    first = write(tmp_path / "first", LIBRARY)
    linked = shutil.copytree(first, tmp_path / "zweiter Ort ä", copy_function=os.symlink)
    unrelated = ("other/__init__.py", "ml_dtypes-1.2.dist-info/INSTALLER", "ml_dtypes/tests/test_it.py")
    compileall.compile_dir(write(linked, dict.fromkeys(unrelated, b"uv")), quiet=1)
    assert list(linked.glob("ml_dtypes/__pycache__/*.pyc"))
    assert measure_in(linked) == measure_in(first)


def test_a_file_that_cannot_be_read_is_named(tmp_path, measure_in):
    site = write(tmp_path, LIBRARY)
    (site / "ml_dtypes/loop.py").symlink_to("loop.py")
    with pytest.raises(Malformed, match=r"cannot measure .*loop\.py"):
        measure_in(site)


@pytest.mark.parametrize(
    ("party", "modules"),
    [
        ("device", "client_tee.platforms.simulated, client_tee.service, simgpu.gpu, ml_dtypes"),
        ("device", "client_tee.hosting.hosted_model, client_tee.jobs.training, simgpu.gpu, ml_dtypes"),
        ("recorder", "cloud_recorder.server.daemon, cloud_recorder.worker.fork_server"),
    ],
)
def test_what_a_party_loads_is_measured(party, modules):
    code = f"""
import sys
before = set(sys.modules)
import {modules}, grt_trust.tls
print(*(getattr(sys.modules[name], "__file__", None) or "" for name in set(sys.modules) - before))
print(*(line.split()[-1] for line in open("/proc/self/maps") if line.rpartition("/")[2].startswith("lib")))
"""
    components = [*measured_files.interpreter(), *measured_files.libraries(party)]
    sets = [measured_files.source_files(PACKAGES[party]), *(each.files for each in components)]
    measured = {Path(path).resolve() for files in sets for path in files.values()}
    unmeasured = {Path(path).resolve() for path in in_python(code)} - measured
    of_the_system = r"lib(?!python|ssl|crypto)[\w+.-]*\.so[.\d]*|_sysconfigdata.*"
    assert not {
        path for path in unmeasured if ".libs" in str(path) or not re.fullmatch(of_the_system, path.name)
    }
    assert {each.name for each in components} >= {"python", *LIBRARIES[party]}


def test_a_confined_tee_imports_no_package_that_is_not_measured(tmp_path):
    code = """
import importlib.util, sys
from grt_trust.os.confinement import confine_tee
sys.path.append(f"{sys.prefix}/lib/python{sys.version_info[0]}.{sys.version_info[1]}/site-packages")
confine_tee(sys.argv[1])
print(*(name for name in sys.argv[2:] if importlib.util.find_spec(name)))
print(*(entry for entry in sys.path if "site-packages" in entry))
"""
    allowed = ["csv", *(module for library in LIBRARIES["device"] for module in modules_of(library))]
    assert in_python(code, tmp_path, "aiohttp", *allowed) == allowed


def test_files_are_read_once_and_again_when_they_change_in_any_way(cache, files, reads):
    first = hash_sets([files])
    assert hash_sets([files]) == first and len(reads) == 2
    path = Path(files["b.so"])
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # until the file system's clock ticks
        path.write_bytes(b"B.so")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert hash_sets([files]) != first
    assert len(list(cache.iterdir())) == 1


def test_a_file_that_has_only_just_changed_is_not_remembered(cache, files, reads, monkeypatch):
    monkeypatch.setattr(file_digests, "_SETTLING_NS", 60 * 10**9)
    assert hash_sets([files]) == hash_sets([files]) and len(reads) == 4


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:70], lambda data: data[::-1]])
def test_a_damaged_cache_only_costs_time(cache, files, reads, damage):
    honest = hash_sets([files])
    (entry,) = cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert hash_sets([files]) == hash_sets([files]) == honest and len(reads) == 4


@pytest.mark.parametrize("flaw", ["writable by others", "another user's", "a link"])
def test_a_cache_that_others_can_write_is_not_believed(cache, files, reads, monkeypatch, flaw):
    honest = hash_sets([files])
    if flaw == "writable by others":
        cache.chmod(0o777)
    elif flaw == "a link":
        cache.symlink_to(cache.rename(cache.with_name("elsewhere")))
    else:
        monkeypatch.setattr(os, "geteuid", lambda: cache.stat().st_uid + 1)
    assert hash_sets([files]) == honest and len(reads) == 4


def test_shared_memory_stands_in_for_an_unusable_cache_folder(cache, files, reads, tmp_path):
    (tmp_path / "cache").touch()
    honest = hash_sets([files])
    assert hash_sets([files]) == honest and len(reads) == 2
    shutil.rmtree(tmp_path / "shm")
    (tmp_path / "shm").touch()
    assert hash_sets([files]) == honest and len(reads) == 4


def test_hashing_leaves_no_thread_and_needs_none(cache, files, monkeypatch):
    monkeypatch.setattr(file_digests, "_SETTLING_NS", 60 * 10**9)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3})
    tasks = Path("/proc/self/task")
    for _ in range(200):
        before = set(tasks.iterdir())
        honest = hash_sets([files])
        assert set(tasks.iterdir()) <= before

    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert hash_sets([files]) == honest


def test_a_chain_proves_only_the_parts_that_give_its_code_hash(home, authority):
    def proved(parts):
        report = DeviceIdentity.load(home, code._replace(parts=parts)).report("nonce")
        return examine(signer_chain(REPORT, report), REPORT.signer, (authority.certificate,)).parts

    code = measure("device", b"library")
    first, second, *rest = code.parts
    assert proved(code.parts) == (Part("boot", "", hashlib.sha256(code.boot).hexdigest()), *code.parts)
    assert proved((first._replace(version="9"), second, *rest)) == proved((first, *rest)) == ()
    # These parts do hash to the code, but hide one inside another's version.
    merged = Part(
        first.name, f"{first.version} {first.digest}\n{second.name} {second.version}", second.digest
    )
    assert code._replace(parts=(merged, *rest)).proved_parts
    with pytest.raises(Refused, match="unreadable"):
        proved((merged, *rest))
    recorder = booted(home, "recorder").leaf(Role.RECORDER_TLS)
    assert examine(recorder.chain, Role.RECORDER_TLS, (authority.certificate,)).parts == ()
