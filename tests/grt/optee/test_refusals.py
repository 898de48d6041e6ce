"""What the platform optee says before it is built, and what it cannot do. None of this needs QEMU."""

import re
import shutil

import pytest

import grt
from grt import engine_build
from grt.home.folder import Home
from grt.optee import debian, guest, layout, tools
from grt.optee.board import running_board
from grt.optee.debian import TARBALLS, Archive, FetchFailed
from grt.optee.pseudo_ta import Call, Status, Transfer
from grt.optee.recipes import PSEUDO_TA_SOURCES, REPLAYER_SOURCES
from simgpu.engine.config import EngineConfig
from simgpu.settings import SimulatorSettings
from support.networks import small_network
from support.parties import edit_policy


def test_an_unbuilt_or_unknown_platform_names_the_way_out(tmp_path, monkeypatch):
    monkeypatch.setenv("GRT_ENGINE", "numpy")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(grt.InputError, match=r"grt platform build optee|needs Debian 12"):
        grt.Session(small_network(0), platform="OPTEE")
    with pytest.raises(grt.InputError, match="no platform 'sgx'; choose process or optee"):
        grt.Session(small_network(0), platform="sgx")


@pytest.mark.parametrize(
    "words, task",
    [
        (("record", "zoo:mnist", "-o", "r.grt"), "record"),
        (("attest",), "attest"),
        (("job", "attest", "job.json", "--recording", "r.grt", "-o", "report"), "run sealed jobs"),
    ],
)
def test_what_it_cannot_do_yet_says_so(device, words, task):
    assert f"optee cannot {task} yet" in device.refusal(2, *words, "--platform", "optee")


@pytest.mark.parametrize(
    "source, cause",
    [("linux=.", "no source 'linux'"), ("tf-a", "write it as"), ("optee=gone", "gone does not exist")],
)
def test_a_source_of_the_users_is_checked_first(device, source, cause):
    assert cause in device.refusal(2, "platform", "build", "optee", "--source", source)


@pytest.mark.skipif(not shutil.which("dpkg-query"), reason="this is not Debian")
def test_a_missing_package_is_named_with_the_command_that_installs_it(monkeypatch):
    monkeypatch.setattr(tools, "_PACKAGES", ("dpkg", "no-such-package"))
    with pytest.raises(grt.InputError, match=r"apt-get install --no-install-recommends no-such-package`"):
        tools.require_packages()


def test_a_tarball_with_another_hash_is_neither_used_nor_kept(tmp_path, monkeypatch):
    name = TARBALLS["zstd"].file
    monkeypatch.setattr(
        debian.Archive, "_apt", lambda _, words, folder, advice: (folder / name).write_text("other")
    )
    with pytest.raises(grt.InputError, match=r"known hash.*--source zstd=FILE") as refusal:
        Archive(tmp_path, tmp_path / "downloads", {}).unpack("zstd", tmp_path / "zstd")
    assert not (tmp_path / "downloads").exists()
    assert not isinstance(refusal.value, FetchFailed), "the tests of the machine skip at that one"


def test_a_tree_or_a_tarball_of_the_users_takes_debians_place(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/Makefile").write_text("all:")
    tarball = tmp_path / shutil.make_archive(tmp_path / "mine", "gztar", tmp_path, "mine")
    archive = Archive(
        tmp_path, tmp_path, {"optee": tmp_path / "mine", "zstd": tarball, "tf-a": tmp_path / "mine/Makefile"}
    )
    for name in ("optee", "zstd"):
        assert (archive.unpack(name, tmp_path / name) / "Makefile").read_text() == "all:"
    with pytest.raises(grt.InputError, match="neither a folder nor a tar archive"):
        archive.unpack("tf-a", tmp_path / "tf-a")


def test_python_and_c_agree_on_numbers_and_addresses():
    headers = "".join(
        path.read_text() for path in (*PSEUDO_TA_SOURCES.glob("*.h"), REPLAYER_SOURCES / "grt_replay.h")
    )
    code = re.sub(r"/\*.*?\*/", "", headers, flags=re.DOTALL)
    for name, members in (("grt_pta_command", Call), ("grt_status", Status), ("grt_transfer", Transfer)):
        body = re.search(rf"enum {name} {{(.*?)}}", code, re.DOTALL)[1]
        assert re.findall(r"GRT_(?:PTA_)?(\w+)", body) == [member.name for member in members]
    for name in ("PROVISIONING_BASE", "PROVISIONING_SIZE", "GPU_REGISTERS_BASE", "ARENA_SIZE"):
        assert int(re.search(rf"#define {name} (0x[0-9a-f]+)", code)[1], 16) == getattr(layout, name)
    assert (
        int(re.search(r"#define GPU_MEMORY_LIMIT \((\d+)UL << 30\)", code)[1]) << 30
        == layout.GPU_MEMORY_LIMIT
    )


def test_more_secure_memory_than_the_board_maps_is_refused_before_it_boots(tmp_path):
    Home(tmp_path).ensure()
    settings = SimulatorSettings(engine_build.choose("numpy"), memory_mib=17 << 10, fault=None)
    with pytest.raises(grt.InputError, match="at most 16GiB"), running_board(None, tmp_path, settings):
        pass


@pytest.mark.parametrize(
    "line, cause", [('platforms = ["process"]', "platform optee"), ('engines = ["numpy"]', "engine cpu")]
)
def test_a_board_that_the_policy_does_not_allow_is_refused_before_it_boots(tmp_path, line, cause):
    Home(tmp_path).ensure()
    edit_policy(tmp_path, "\n[this_device]", f"\n[this_device]\n{line}\n")
    (library := tmp_path / "engine.so").write_bytes(b"only measured")
    settings = SimulatorSettings(EngineConfig("cpu", bytes(library)), memory_mib=None, fault=None)
    with pytest.raises(grt.TrustError, match=f"uses the {cause}"), running_board(None, tmp_path, settings):
        pass


def test_a_record_that_is_too_large_for_the_flash_is_refused(tmp_path):
    with (tmp_path / "flash").open("wb") as flash:
        guest._write_flash(flash.fileno(), b"", 4096, bytes(layout.PROVISIONING_SIZE - 80))
        with pytest.raises(grt.InputError, match="trust fewer authorities"):
            guest._write_flash(flash.fileno(), b"", 4096, bytes(layout.PROVISIONING_SIZE - 79))
