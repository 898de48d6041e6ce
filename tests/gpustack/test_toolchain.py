import ctypes
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpustack import toolchain
from gpustack.toolchain import ToolchainError, build_library, cached, preprocess

ANSWER = {
    "main.c": '#include "answer.h"\nint answer(void) { return ANSWER; }',
    "answer.h": "#define ANSWER 7",
}


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "grt"


def answer(sources):
    return ctypes.CDLL(str(build_library(sources))).answer()


def test_a_cache_hit_starts_no_process(monkeypatch, cache_folder):
    first = build_library(ANSWER)
    monkeypatch.delattr(subprocess, "run")
    assert build_library(ANSWER) == first
    assert list(cache_folder.iterdir()) == [first]


def test_a_changed_header_of_the_program_rebuilds():
    assert (answer(ANSWER), answer(ANSWER | {"answer.h": "#define ANSWER 8"})) == (7, 8)


def test_a_changed_header_of_the_kernel_rebuilds(tmp_path, monkeypatch):
    monkeypatch.setattr(toolchain, "INCLUDE_FOLDER", tmp_path)
    for value in (1, 2):
        (tmp_path / "answer.h").write_text(f"#define ANSWER {value}")
        assert answer({"main.c": ANSWER["main.c"]}) == value


def test_cc_may_carry_options_and_they_rebuild(monkeypatch):
    for value in (3, 4):
        monkeypatch.setenv("CC", f"{shutil.which('cc')} -DANSWER={value}")
        assert answer(ANSWER | {"answer.h": ""}) == value


def test_no_compiler_on_the_path(monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(
        ToolchainError, match=r"^no C compiler found: install gcc or clang, or name one in CC$"
    ):
        build_library(ANSWER)


@pytest.mark.parametrize(
    ("cc", "cause"),
    [("no-such-cc", "no C compiler found at CC=no-such-cc"), ("'", "no command line"), ("false", "status 1")],
)
def test_a_bad_cc_is_named(monkeypatch, cc, cause):
    monkeypatch.setenv("CC", cc)
    with pytest.raises(ToolchainError, match=cause):
        build_library(ANSWER)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("\nint f(void) { return x; }", "bad.c:2"), ("int g(void); int f(void) { return g(); }", "undefined")],
)
def test_a_failed_build_is_one_line_and_is_not_cached(text, cause, cache_folder):
    with pytest.raises(ToolchainError, match=cause) as caught:
        build_library({"bad.c": text})
    assert "\n" not in str(caught.value)
    assert not cache_folder.exists()


def test_preprocessing_sees_the_kernel_and_not_the_c_library(tmp_path):
    source = tmp_path / "unit.c"
    source.write_text("#include <linux/io.h>\nint marker;")
    text = preprocess(source)
    assert "u32 readl(" in text
    assert f'# 2 "{source}"' in text
    source.write_text("#include <stdio.h>")
    with pytest.raises(ToolchainError, match=r"stdio\.h"):
        preprocess(source)


def test_key_parts_do_not_run_together():
    assert cached([b"ab", b"c"], ".txt", lambda: b"1") != cached([b"a", b"bc"], ".txt", lambda: b"2")


def test_racing_writers_never_show_half_a_file(cache_folder):
    content = bytes(range(256)) * 4096
    with ThreadPoolExecutor(8) as pool:
        seen = list(pool.map(lambda _: cached([b"key"], ".bin", lambda: content).read_bytes(), range(16)))
    assert set(seen) == {content}
    assert len(list(cache_folder.iterdir())) == 1


def test_an_unwritable_cache_still_builds_once(cache_folder):
    cache_folder.parent.write_text("a file where the folder should be")
    path = cached([b"key"], ".txt", lambda: b"made")
    assert path.read_bytes() == b"made"
    assert cached([b"key"], ".txt", lambda: b"made again").read_bytes() == b"made"
