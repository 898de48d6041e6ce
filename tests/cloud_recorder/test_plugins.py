"""Drivers from outside the package. examples/pico_driver is the plug-in, whole or with a mistake."""

import shutil

import numpy as np
import pytest

import grt
from cloud_recorder.driver_table import find_sources, outside_digest
from cloud_recorder.drivers import _build, load_stack
from cloud_recorder.plugins.source import MAX_TOTAL_SIZE, PluginSource
from cloud_recorder.worker.request import BadRequest, compile_request
from gpushim.messages import Request
from gpuspec.skus import SKUS
from gpustack.toolchain import ToolchainError
from grt.home.folder import Home
from grt.recordings.remote.endpoint import RecorderEndpoint
from support.commands import Device
from support.loopback import TracedGpu, hello_for, stack
from support.networks import oracle, small_network
from support.paths import ROOT
from support.service import tiny

PICO = ROOT / "examples/pico_driver"
FEEDS = {"x": np.random.default_rng(0).standard_normal((1, 3, 16, 16), np.float32)}
MANIFEST = (PICO / "driver.toml").read_text()
SMALLEST = 'format = 1\nname = "tiny"\nsources = ["*.c"]\n{}\n[device_tree.g71-mp8]\n'
ENTRY_POINTS = "int init_module(void) { return 0; }\nvoid cleanup_module(void) {}\n"


def plugin(folder, files, keys=""):
    """Writes a plug-in that is quick to build. `keys` are more lines of its manifest."""
    for name, text in ({"driver.toml": SMALLEST.format(keys), "main.c": ENTRY_POINTS} | files).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def pico_with(folder, old, new):
    assert old in MANIFEST
    shutil.copytree(PICO, folder, dirs_exist_ok=True)
    (folder / "driver.toml").write_text(MANIFEST.replace(old, new))
    return folder


def measured(*folders):
    return outside_digest(find_sources(None, folders).values())


@pytest.fixture(scope="module")
def recorder(tmp_path_factory):
    """A home whose recorder offers pico and a driver that serves no request, and that recorder's address."""
    cloud = Device(tmp_path_factory.mktemp("cloud"))
    with cloud.serving("--driver-plugin", PICO, plugin(cloud.folder / "tiny", {})) as (url, _):
        yield cloud.home, url


def enrol(recorder, tmp_path, monkeypatch, sku):
    Home(tmp_path / "phone").ensure(sku, maker=recorder[0], recorder=False)
    monkeypatch.setenv("GRT_HOME", str(tmp_path / "phone"))


@pytest.mark.parametrize("sku", PluginSource.read(PICO).device_trees)
def test_the_example_records_and_replays_as_onnxruntime_computes(recorder, tmp_path, monkeypatch, sku):
    enrol(recorder, tmp_path, monkeypatch, sku)
    model = small_network(0)
    with grt.Session(model, server=recorder[1], driver="pico") as session:
        for feeds in (FEEDS, {"x": -2 * FEEDS["x"]}):
            expected = list(oracle(model, feeds).values())
            np.testing.assert_allclose(session.run(None, feeds), expected, rtol=1e-4, atol=1e-5)
    assert list((tmp_path / "phone/recordings").glob("*-pico-*.grt"))


def test_a_driver_that_serves_no_request_is_blamed_for_it(recorder, tmp_path, monkeypatch):
    enrol(recorder, tmp_path, monkeypatch, "g71-mp8")
    with pytest.raises(grt.Error, match="the driver answered GET_PROPS with the error 'No such device'"):
        grt.record(small_network(0), server=recorder[1], driver="tiny")


def test_an_endorsement_names_the_measurement_of_the_recorder_with_its_plugins(device):
    Home(device.home).ensure(production=True)
    measurement = load_stack(plugins=[PICO]).measurement
    assert measurement in device.run("trust", "endorse", "--driver-plugin", PICO)
    assert measurement != stack().measurement


@pytest.mark.slow
def test_a_production_recorder_needs_its_plugin_endorsed(device, tmp_path):
    maker = Device(tmp_path / "maker")
    Home(maker.home).ensure(production=True)
    Home(device.home).ensure(maker=maker.home)
    (device.folder / "m.onnx").write_bytes(small_network(0).SerializeToString())
    record = ("record", "m.onnx", "-o", "m.grt", "--driver", "pico")
    offered = {"GRT_SERVE_DRIVER_PLUGIN": str(PICO)}
    assert "grt trust endorse" in device.refusal(3, *record, **offered)
    copy = shutil.copytree(PICO, maker.folder / "elsewhere")
    maker.run("trust", "endorse", "--driver-plugin", copy, "-o", device.folder / "update.json")
    device.run("trust", "add", "update.json")
    done = device.attempt(*record, **offered)
    assert done.returncode == 0, done.stderr


def test_every_file_that_the_build_can_read_is_measured_and_no_other(tmp_path):
    files = {"include/deep/a.h": "", "names.toml": "format = 1\n", "README": "", ".#main.h": ""}
    folder = plugin(tmp_path / "a", files, 'names = "names.toml"')
    for name in ("driver.toml", "main.c", *files):
        before = measured(folder)
        with (folder / name).open("a") as file:
            file.write("\n")
        assert (measured(folder) == before) == (name in ("README", ".#main.h")), name
    assert measured(folder, PICO) == measured(PICO, folder / "driver.toml") != measured(PICO)


def test_what_is_built_is_what_was_read_with_the_manifests_flags_and_names(tmp_path):
    files = {
        "inc/regs.h": "#define STATUS (BASE + 4)\n",
        "trap.c": "#include <regs.h>\nint peek(int);\nint status(void) { return peek(STATUS); }\n",
        "names.toml": "format = 1\n[readers]\npeek.offset = 0\n",
    }
    keys = 'include_dirs = ["inc"]\ndefines = { BASE = 48 }\nnames = "./names.toml"\ndrm = true'
    source = PluginSource.read(plugin(tmp_path / "a", files, keys))
    shutil.rmtree(tmp_path / "a")
    assert "(48 + 4)" in source.units()["trap.c"] and "fence.c" in source.units()
    assert "status" in {site.function for site in _build("tiny", source, b"").sites}


def test_the_assembler_cannot_include_a_file_either(tmp_path):
    folder = plugin(tmp_path / "a", {"b.c": '#define BIN "bin"\n__asm__(".inc" BIN " \\"other.bin\\"");\n'})
    with pytest.raises(ToolchainError, match=r"b\.c has the assembler's \.incbin"):
        load_stack(plugins=[folder])


def test_a_recording_that_would_fail_on_its_second_inference_is_withheld(device):
    folder = shutil.copytree(PICO, device.folder / "untidy")
    line = next(line for line in (PICO / "gpu.c").read_text().splitlines() if "JS_HEAD_NEXT" in line)
    untidy = "{ u32 jobs = readl(pico->regs + 0xf04); if (jobs < 99) writel(jobs + 1, pico->regs + 0xf04); }"
    (folder / "gpu.c").write_text((PICO / "gpu.c").read_text().replace(line, untidy + line))
    (device.folder / "m.onnx").write_bytes(small_network(0).SerializeToString())
    record = ("record", "m.onnx", "-o", "m.grt", "--driver", "pico")
    refusal = device.refusal(5, *record, GRT_SERVE_DRIVER_PLUGIN=str(folder))
    assert "would not replay twice" in refusal and "SHADER_CONFIG" in refusal


def test_a_header_outside_the_measured_files_cannot_be_included(tmp_path):
    (tmp_path / "outside.h").write_text("")
    folder = plugin(tmp_path / "a", {"b.c": f'#include "{tmp_path}/outside.h"\n'})
    with pytest.raises(
        ToolchainError, match=r"b\.c includes .*outside\.h', which is not one of the measured"
    ):
        load_stack(plugins=[folder])


def test_the_device_tree_is_grts_with_the_common_properties_and_then_the_skus(tmp_path):
    own = '[device_tree.t860-mp4]\n"pico,job-slot" = 1\njob-timeout-ms = false\nclock-names = ["a", "b"]'
    trees = PluginSource.read(pico_with(tmp_path, "[device_tree.t860-mp4]", own)).device_trees
    assert list(trees) == list(SKUS)
    assert trees["g71-mp8"]["pico,aarch64-tables"] == () and trees["g71-mp8"]["pico,job-slot"] == 2
    assert trees["t860-mp4"] == {
        "compatible": ("example,pico-mali",),
        "interrupt-names": ("job", "mmu", "gpu"),
        "pico,job-slot": 1,
        "pico,address-space": 3,
        "clock-names": ("a", "b"),
    }


def test_a_device_whose_sku_the_driver_does_not_claim_is_told_so(tmp_path):
    hello = hello_for(TracedGpu("g52-mp2"), Request(tiny(), "md", driver="tiny"))
    with pytest.raises(BadRequest, match="tiny has no device tree for a g52-mp2, only for g71-mp8"):
        compile_request("a-device", hello, load_stack(plugins=[plugin(tmp_path, {})]).drivers)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("format = 1", "", "does not state its format"),
        ("format = 1", "format = 2", "upgrade grt"),
        ('"pico"', "pico", r"not TOML .*line 5"),
        ("sources =", "source =", "unknown field `source`"),
        ('"pico"', '"mali"', "taken by grt itself"),
        ('"pico"', '"panfrost"', "taken by grt itself"),
        ('"pico"', '"../pico"', "name '../pico' is not valid"),
        ('"gpu.c", "mmu.c", "glue.c"', "", "`sources` is empty"),
        ('"gpu.c"', '"gpus.c"', "`sources` names 'gpus.c', and there is no such file"),
        ('"gpu.c"', '"."', "no such file"),
        ('"gpu.c"', '"pico.h"', "not named like a C file"),
        ('"gpu.c"', '"../gpu.c"', "not a path inside"),
        ('"pico.h"', '"/usr/include/*.h"', "not a path inside"),
        ("headers", 'include_dirs = ["inc"]\nheaders', "'inc', which is not a folder"),
        ("headers", 'names = "n.toml"\nheaders', "'n.toml', which is not a file"),
        ("headers", 'defines = { "A B" = 1 }\nheaders', "macro 'A B' is not valid"),
        ("g52-mp2", "g57", "unknown SKU 'g57'; choose from g71-mp8"),
        (MANIFEST[MANIFEST.index("[device_tree.") :], "", "supports no SKU"),
        ("= 2", "= -2", "pico,job-slot cannot be -2"),
        ("= 2", "= [2, 3]", r"cannot be \[2, 3\]"),
        ('"pico,job-slot"', '"job slot"', "not a device-tree property's name"),
    ],
)
def test_a_mistake_in_the_manifest_is_named(tmp_path, old, new, cause):
    with pytest.raises(ToolchainError, match=cause):
        find_sources(None, [pico_with(tmp_path, old, new)])


def test_a_mistake_in_the_folders_is_named(tmp_path):
    large = plugin(tmp_path / "large", {})
    with (large / "table.h").open("wb") as file:
        file.truncate(MAX_TOTAL_SIZE)
    for folders, cause in (
        ([tmp_path / "none"], "is not a folder"),
        ([tmp_path], "has no driver.toml"),
        ([PICO, PICO], "taken by the plug-in"),
        ([large], "above the limit"),
        (
            [
                plugin(
                    tmp_path / "twice",
                    {"b/main.c": "", "driver.toml": SMALLEST.replace("*.c", "**/*.c").format("")},
                )
            ],
            "two of the build's files",
        ),
    ):
        with pytest.raises(ToolchainError, match=cause):
            find_sources(None, folders)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"b.c": "#include <linux/regmap.h>\n"}, r"failed: b\.c:1:.*linux/regmap\.h"),
        ({"b.c": "\nint f(void) { return unknown; }\n"}, r"b\.c:2:.*unknown"),
        ({"b.c": "int g(void);\nint f(void) { return g(); }\n"}, "undefined .*g"),
        ({"b.c": "void f(void *p) { goto *p; }\n"}, r"b\.c:1:"),
        ({"b.c": "const char *built = __TIME__;\n"}, r"b\.c:1:.*reproducible"),
        ({"b.c": ENTRY_POINTS}, "multiple definition of .*_module"),
        ({"main.c": "int x;\n"}, "no source defines init_module"),
        ({"driver.toml": SMALLEST.format('names = "n"'), "n": "locks = []"}, "n does not state its format"),
    ],
)
def test_source_that_cannot_be_built_is_refused_with_its_place(tmp_path, files, cause):
    with pytest.raises(ToolchainError, match=f"cannot build the plug-in .*{cause}"):
        load_stack(plugins=[plugin(tmp_path, files)])


def test_a_recorder_reports_a_bad_plugin_in_one_line_whether_it_is_local_or_not(device, monkeypatch):
    monkeypatch.setenv("GRT_SERVE_DRIVER_PLUGIN", str(plugin(device.folder / "bad", {"driver.toml": "name"})))
    assert "bad': driver.toml: it is not TOML" in device.refusal(2, "serve", "--port", 0)
    with RecorderEndpoint(Home(device.home)) as local, pytest.raises(grt.InputError, match="it is not TOML"):
        local.url()
