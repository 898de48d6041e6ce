import errno
import io
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from grt.errors import InputError
from grt.files import check_writable, read_file, whole_file


@pytest.fixture(params=["nameless drafts", "named drafts"])
def folder(request, tmp_path, monkeypatch):
    """A folder on a file system with O_TMPFILE, and on one without."""
    real_open = os.open

    def open_without_tmpfile(path, flags, *rest, **options):
        if flags & os.O_TMPFILE == os.O_TMPFILE:
            raise OSError(errno.EOPNOTSUPP, "Operation not supported")
        return real_open(path, flags, *rest, **options)

    if request.param == "named drafts":
        monkeypatch.setattr(os, "open", open_without_tmpfile)
    return tmp_path


def write(path, data=b"new"):
    with whole_file(path) as file:
        file.write(data)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("name", ["out", "n" * 255])
def test_a_file_appears_or_changes_only_at_the_end(folder, name):
    with whole_file(folder / name) as file:
        file.write(b"first")
        file.flush()
        assert not (folder / name).exists()
    with whole_file(folder / name) as file:
        file.write(b"second")
        file.flush()
        assert (folder / name).read_bytes() == b"first"
    assert contents(folder) == {name: b"second"}


@pytest.mark.parametrize(
    ("raised", "seen"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "No space left"), InputError)],
)
def test_a_failure_changes_nothing(folder, raised, seen):
    write(folder / "old", b"old")
    for name in ("old", "new"):
        with pytest.raises(seen), whole_file(folder / name) as file:
            file.write(b"half")
            raise raised
    assert contents(folder) == {"old": b"old"}


def test_a_killed_writer_leaves_nothing(tmp_path):
    try:
        os.close(os.open(tmp_path, os.O_WRONLY | os.O_TMPFILE))
    except OSError:
        pytest.skip("the temporary folder's file system has no O_TMPFILE")
    code = (
        "import os, sys, grt.files\n"
        "with grt.files.whole_file(sys.argv[1]) as file:\n"
        "    file.write(bytes(1 << 20)); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", code, tmp_path / "out"]).returncode == -9
    assert contents(tmp_path) == {}


def test_a_new_file_follows_the_umask_and_a_replaced_one_keeps_its_mode(folder):
    before = os.umask(0o027)
    try:
        write(folder / "out")
    finally:
        os.umask(before)
    assert (folder / "out").stat().st_mode & 0o777 == 0o640
    (folder / "out").chmod(0o600)
    write(folder / "out")
    assert (folder / "out").stat().st_mode & 0o777 == 0o600


def test_a_symlink_is_followed_even_to_a_file_yet_to_be(folder):
    (folder / "link").symlink_to("real")
    for data in (b"first", b"second"):
        write(folder / "link", data)
        assert (folder / "link").is_symlink()
        assert (folder / "real").read_bytes() == data


def test_an_archive_can_be_written_to_a_pipe(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    check_writable(pipe)  # It must not wait for a reader.
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(read_file, pipe, 4 << 20, "archive")
        with whole_file(pipe) as file:
            np.savez(file, x=np.arange(300_000))
    assert np.array_equal(np.load(io.BytesIO(received.result()))["x"], np.arange(300_000))
    assert pipe.is_fifo()


def test_an_archive_can_be_written_to_a_device():
    with whole_file(os.devnull) as file:
        np.savez(file, x=np.arange(300_000))
    assert read_file(os.devnull, 0, "archive") == b""


@pytest.mark.parametrize("use", [check_writable, write])
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("missing/out", "create its folder"),
        ("two\nlines/out", "create its folder"),
        (".", "it is a folder"),
        ("file/out", "not a directory"),
        ("loop", "symbolic links"),
        ("n" * 256, "too long"),
    ],
)
def test_a_path_that_cannot_be_written_is_refused_in_one_line(folder, use, name, cause):
    (folder / "file").touch()
    (folder / "loop").symlink_to("loop")
    with pytest.raises(InputError, match=cause) as refusal:
        use(folder / name)
    assert "\n" not in str(refusal.value)


def test_checking_changes_nothing(folder):
    write(folder / "old", b"old")
    check_writable(folder / "old")
    check_writable(folder / "new")
    assert contents(folder) == {"old": b"old"}


def test_a_file_is_read_up_to_the_limit(tmp_path):
    write(tmp_path / "in", b"12345")
    assert read_file(tmp_path / "in", 5, "model") == b"12345"
    for path in (tmp_path / "in", "/dev/zero"):
        with pytest.raises(InputError, match=r"the model .* above the limit of 4 bytes"):
            read_file(path, 4, "model")


@pytest.mark.parametrize(("name", "cause"), [("missing", "no such file"), (".", "is a directory")])
def test_an_unreadable_file_is_named(tmp_path, name, cause):
    with pytest.raises(InputError, match=f"cannot read the model .*: {cause}"):
        read_file(tmp_path / name, 5, "model")
