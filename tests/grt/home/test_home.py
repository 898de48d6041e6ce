import subprocess
import sys

import pytest

from grt.errors import InputError
from grt.home.folder import MAX_HISTORY_SIZE, Home
from grt_trust.identity import DeviceIdentity, RecorderIdentity


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("GRT_HOME", str(tmp_path / "deep" / "home"))
    return Home.locate()


def test_where_the_home_is(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    for setting, folder in {"here": "here", "~/mine": "user/mine", "": "data/grt"}.items():
        monkeypatch.setenv("GRT_HOME", setting)
        assert Home.locate().folder == tmp_path / folder
    assert not list(tmp_path.iterdir())


def test_only_the_first_use_provisions(home):
    assert home.ensure("t860-mp4")
    device = DeviceIdentity.load(home.folder)
    assert not home.ensure()
    assert not home.ensure("t860-mp4")
    with pytest.raises(InputError, match="is a t860-mp4 and cannot become a g52-mp2"):
        home.ensure("g52-mp2")
    assert (home.sku, DeviceIdentity.load(home.folder).id) == ("t860-mp4", device.id)


def test_a_folder_that_holds_other_things_can_be_a_home(tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    assert Home(tmp_path).sku == "g71-mp8"
    assert Home(tmp_path).recordings.is_dir()
    assert (tmp_path / "mine.txt").read_text() == "mine"


def test_an_unknown_sku_creates_nothing(home):
    with pytest.raises(InputError, match="choose one of g71-mp8"):
        home.ensure("g99")
    assert not home.folder.exists()


def test_racing_processes_agree_on_one_identity(home):
    code = (
        "import sys, grt.home.folder, grt_trust.identity\n"
        "home = grt.home.folder.Home.locate(); print(flush=True); sys.stdin.read()\n"
        "print(home.ensure(), grt_trust.identity.DeviceIdentity.load(home.folder).id)"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    racers = [subprocess.Popen([sys.executable, "-c", code], **pipes) for _ in range(5)]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        racer.stdin.close()
    answers = []
    for racer in racers:
        with racer:
            answers.append(racer.stdout.read().split())
    device = DeviceIdentity.load(home.folder)
    assert sorted(answers) == [["False", device.id]] * 4 + [["True", device.id]]
    assert RecorderIdentity.load(home.folder).policy == device.policy


def test_a_provisioned_home_loads_no_cryptography(home):
    home.ensure()
    code = (
        "import sys, grt.home.folder; print(grt.home.folder.Home.locate().sku, 'cryptography' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["g71-mp8", "False"]


@pytest.mark.parametrize("path", ["file", "file/home"])
def test_a_home_that_cannot_be_made_is_refused(tmp_path, path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="set GRT_HOME to a writable folder"):
        Home(tmp_path / path).ensure()


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("version", "grt home 3\n", "later release"),
        ("version", "1.0.3\n", "damaged"),
        ("version", None, "no version file"),
        ("hardware/secret", None, "hardware/secret is missing"),
        ("hardware/sku", "", "names no GPU"),
        ("hardware/sku", "g99-mp1\n", "does not know"),
    ],
)
def test_a_damaged_home_is_reported_and_not_replaced(home, name, text, cause):
    home.ensure()
    root = (home.folder / "root.pem").read_text()
    (home.folder / name).unlink()
    if text is not None:
        (home.folder / name).write_text(text)
    with pytest.raises(InputError, match=cause):
        home.ensure()
    assert (home.folder / "root.pem").read_text() == root


def test_a_history_is_kept_up_to_its_limit(home):
    home.ensure()
    assert home.read_history() == b""
    home.write_history(bytes(MAX_HISTORY_SIZE))
    home.write_history(b"x" * (MAX_HISTORY_SIZE + 1))
    assert home.read_history() == bytes(MAX_HISTORY_SIZE)
    (home.folder / "history").write_bytes(bytes(MAX_HISTORY_SIZE + 1))
    assert home.read_history() == b""


def test_an_unusable_history_is_no_error(home):
    (home.folder / "history").mkdir(parents=True)
    home.write_history(b"lost")
    assert home.read_history() == b""
