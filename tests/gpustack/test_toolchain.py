import contextlib
import ctypes
import errno
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpustack import build_folders, toolchain
from gpustack.toolchain import ToolchainError, build_library, cached, preprocess
from support.commands import wait_until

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
    [
        ("no-such-cc", "no C compiler found at CC=no-such-cc"),
        ("'", "must be a valid command line"),
        ("false", "status 1"),
    ],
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
    assert not list(cache_folder.iterdir())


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


@pytest.mark.parametrize(
    ("built_with", "wanted", "is_used"),
    [("", "", True), ("cc", "cc", True), ("cc", "", True), ("", "no-such-cc", False), ("cc -O3", "", False)],
)
def test_what_a_compiler_built_is_used_when_it_is_gone(monkeypatch, tmp_path, built_with, wanted, is_used):
    monkeypatch.setenv("CC", built_with)
    built = build_library(ANSWER)
    monkeypatch.setenv("CC", wanted)
    monkeypatch.setenv("PATH", str(tmp_path))
    if is_used:
        assert build_library(ANSWER) == built
        with pytest.raises(ToolchainError, match="no C compiler found"):
            build_library(ANSWER | {"answer.h": "#define ANSWER 8"})
        built.write_bytes(b"damaged")
    with pytest.raises(ToolchainError, match="no C compiler found"):
        build_library(ANSWER)


class GatedCompiler:
    """The real compiler, behind a script that counts its runs and waits for `let_through`."""

    def __init__(self, folder):
        self._folder, self.path = folder, folder / "gated-cc"
        self.path.write_text(
            f'#!/bin/sh\ntouch "$TMPDIR/its-own-file"; echo >> {folder}/runs\n'
            f'until [ -e {folder}/open ]; do sleep 0.05; done\nexec cc "$@"\n'
        )
        self.path.chmod(0o755)
        (folder / "runs").touch()

    @property
    def runs(self):
        return len((self._folder / "runs").read_text())

    def let_through(self):
        (self._folder / "open").touch()


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return folder


@pytest.fixture
def compiler(tmp_path, temporary, monkeypatch):
    gated = GatedCompiler(tmp_path)
    monkeypatch.setenv("CC", str(gated.path))
    return gated


@contextlib.contextmanager
def builder():
    program = f"from gpustack.toolchain import build_library as b; print(flush=True); print(b({ANSWER}))"
    with subprocess.Popen(
        [sys.executable, "-c", program], stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        try:
            process.stdout.readline()
            yield process
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)


def test_first_users_share_one_build(compiler, cache_folder):
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
        processes = [stack.enter_context(builder()) for _ in range(4)]
        threads = [pool.submit(build_library, ANSWER) for _ in range(4)]
        compiler.let_through()
        paths = {process.communicate()[0].strip() for process in processes}
        paths |= {str(thread.result()) for thread in threads}
    assert compiler.runs == 1 and paths == set(map(str, cache_folder.iterdir()))


@pytest.mark.parametrize("kill", [os.kill, os.killpg])  # The first leaves its compiler running.
def test_a_killed_builder_blocks_nobody_and_leaves_nothing(compiler, temporary, cache_folder, kill):
    with builder() as doomed:
        wait_until(lambda: compiler.runs == 1)
        with builder() as waiting:
            kill(doomed.pid, signal.SIGKILL)
            wait_until(lambda: compiler.runs == 2, toolchain.BUILD_LOCK_TIMEOUT / 2)
            if kill is os.kill:
                os.killpg(doomed.pid, signal.SIGKILL)
            compiler.let_through()
            assert waiting.wait() == 0
    assert [build_library(ANSWER)] == list(cache_folder.iterdir())
    assert not list(temporary.iterdir())


def test_a_stopped_builder_is_not_waited_for_for_ever(compiler, monkeypatch):
    monkeypatch.setattr(toolchain, "BUILD_LOCK_TIMEOUT", 0.1)
    with builder() as stopped:
        wait_until(lambda: compiler.runs == 1)
        os.killpg(stopped.pid, signal.SIGSTOP)
        compiler.let_through()
        assert answer(ANSWER) == 7
        os.killpg(stopped.pid, signal.SIGCONT)
        assert stopped.wait() == 0, "its folder was not taken for an abandoned one"


def test_with_an_unwritable_cache_the_next_build_clears_what_a_killed_one_left(
    compiler, temporary, cache_folder
):
    cache_folder.parent.write_text("a file where the folder should be")
    with builder() as doomed:
        wait_until(lambda: compiler.runs == 1)
        os.killpg(doomed.pid, signal.SIGKILL)
    compiler.let_through()
    library = build_library(ANSWER)
    assert not list(temporary.iterdir())
    assert subprocess.run(["cat", library], capture_output=True).stdout.startswith(b"\x7fELF")


def test_a_full_cache_leaves_the_work_to_the_temporary_folder(temporary, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", full)
    with build_folders.scratch_folder("grt-build-") as folder:
        assert folder.parent == temporary


def test_another_users_lock_file_removes_nothing(temporary, monkeypatch):
    (ours := temporary / "grt-mine").mkdir()
    (temporary / "grt-mine.grt-lock").touch()
    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        build_folders.remove_abandoned(temporary)
    assert ours.exists()
    build_folders.remove_abandoned(temporary)
    assert not list(temporary.iterdir())
