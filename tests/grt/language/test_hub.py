"""Tests downloads from a mirror on loopback, which serves files by name and has no listing."""

import errno
import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import onnx
import pytest

import grt
from grt.language.hub import fetch
from grt_models import language
from support.sealed import tiny_checkpoint

COMMIT = "c0" * 20
# The hub's library reads its settings once, so each use is a new process. Its retries do not pause.
PRELUDE = "import sys, time; time.sleep = lambda seconds: None; "
GRT = "from grt.cli import main; sys.exit(main())"
ENCODE = "from grt.language.tokeniser import Tokeniser; print(Tokeniser('maker/tiny').encode('7'))"


class Handler(BaseHTTPRequestHandler):
    """A handler that answers as the hub does, apart from the faults that its `Mirror` specifies."""

    def do_HEAD(self):
        mirror = self.server
        revision, _, name = self.path.removeprefix("/maker/tiny/resolve/").partition("/")
        mirror.requests.append((revision, name))
        if name == mirror.dropped:
            return
        if name == mirror.last_answered:
            mirror.refuse_connections()
        if name in mirror.statuses or not (name and (mirror.folder / name).is_file()):
            self.send_response(mirror.statuses.get(name, mirror.missing_status))
            for header in mirror.error_headers.items():
                self.send_header(*header)
            self.send_header("Content-Length", "0")
            self.end_headers()
            return
        data = (mirror.folder / name).read_bytes()
        self.send_response(200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(data).hexdigest())
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data[: len(data) // 2] if name == mirror.truncated else data)

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


class Mirror(ThreadingHTTPServer):
    """A server of one tiny model, with helpers that run grt against it."""

    def __init__(self, scratch):
        super().__init__(("127.0.0.1", 0), Handler)
        self.scratch = scratch
        self.folder = tiny_checkpoint(scratch / "served", "llama")
        self.output = scratch / "model.onnx"
        self.requests = []
        self.statuses = {}
        self.missing_status = 404
        self.error_headers = {}
        self.truncated = None  # the file of which only half is sent
        self.dropped = None  # the file for which the connection closes with no response
        self.last_answered = None  # the file after which connections are refused

    def refuse_connections(self):
        self.shutdown()
        self.socket.close()

    def cache(self, *names):
        """Leaves the cache as another program would, which asked only for these files."""
        code = "import huggingface_hub as hub; [hub.hf_hub_download('maker/tiny', n) for n in sys.argv[1:]]"
        assert self.python(code, *names).returncode == 0

    def python(self, code, *arguments, **variables):
        """Runs Python code in a process whose hub is this mirror."""
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(self.scratch / "cache"),
            "no_proxy": "127.0.0.1",
        }
        command = [sys.executable, "-c", PRELUDE + code, *arguments]
        return subprocess.run(
            command, env=environment | variables, capture_output=True, text=True, timeout=120
        )

    def zoo(self, name="maker/tiny", **variables):
        return self.python(GRT, "zoo", f"hf:{name}", "-o", self.output, **variables)

    def assert_built(self, process):
        assert process.returncode == 0, process.stderr
        assert onnx.load(self.output) == language.build(self.folder)
        self.output.unlink()

    def assert_refused(self, process, cause):
        assert process.returncode == 2 and cause in process.stderr and "Traceback" not in process.stderr, (
            process.stderr
        )
        assert not self.output.exists()


@pytest.fixture
def mirror(tmp_path):
    with Mirror(tmp_path) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_only_the_needed_files_of_one_commit_are_fetched_and_then_work_offline(mirror):
    (mirror.folder / "model.safetensors").rename(mirror.folder / "part.safetensors")
    (mirror.folder / "model_old.safetensors").write_text("stale")
    (mirror.folder / "model.safetensors.index.json").write_text('{"weight_map": {"all": "part.safetensors"}}')
    (mirror.folder / "generation_config.json").write_text('{"repetition_penalty": 1.5}')
    mirror.assert_built(mirror.zoo())
    files = [(revision, name) for revision, name in mirror.requests if revision]
    assert files[0] == ("main", "config.json")
    assert {revision for revision, name in files if name != "config.json"} == {COMMIT}
    assert "model_old.safetensors" not in dict(files).values()
    mirror.assert_built(mirror.zoo(HF_HUB_OFFLINE="1"))


def test_a_tokeniser_comes_with_its_template_and_special_tokens(mirror):
    (mirror.folder / "chat_template.jinja").write_text("{{ bos_token }} {{ messages[0].content }}")
    (mirror.folder / "special_tokens_map.json").write_text('{"bos_token": "1"}')
    assert mirror.python(ENCODE).stdout == "[1, 7]\n"
    assert not any("safetensors" in name for _, name in mirror.requests)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "t5"}, "t5"),
        ({"num_beams": 2}, "num_beams"),
    ],
)
def test_a_model_is_refused_before_its_weights_are_asked_for(mirror, change, cause):
    path = mirror.folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    mirror.assert_refused(mirror.zoo(), cause)
    assert not any("safetensors" in name for _, name in mirror.requests)


def test_a_truncated_download_is_an_error_and_corrupts_nothing(mirror):
    mirror.truncated = "model.safetensors"
    mirror.assert_refused(mirror.zoo(), "cannot download model.safetensors of maker/tiny")
    mirror.assert_refused(mirror.zoo(HF_HUB_OFFLINE="1"), "the hub cannot be reached")
    mirror.truncated = None
    mirror.assert_built(mirror.zoo())


def test_a_file_that_the_hub_fails_to_deliver_does_not_count_as_absent(mirror):
    mirror.statuses["generation_config.json"] = 503
    mirror.assert_refused(mirror.zoo(), "cannot download generation_config.json")


def test_an_unknown_name_is_refused(mirror):
    mirror.assert_refused(mirror.zoo("maker/other"), "check its name")


@pytest.mark.parametrize("fault", ["dropped", "last_answered"])
def test_a_connection_that_fails_midway_does_not_make_a_file_absent(mirror, fault):
    (mirror.folder / "generation_config.json").write_text('{"repetition_penalty": 1.5}')
    mirror.cache("config.json", "model.safetensors")
    setattr(mirror, fault, "generation_config.json" if fault == "dropped" else "config.json")
    mirror.assert_refused(mirror.zoo(), "cannot download generation_config.json")


@pytest.mark.parametrize("offline", ["1", "0"], ids=["told to be offline", "connection refused"])
def test_each_file_that_is_assumed_absent_offline_is_named(mirror, offline):
    (mirror.folder / "chat_template.jinja").write_text("{{ bos_token }} {{ messages[0].content }}")
    (mirror.folder / "special_tokens_map.json").write_text('{"bos_token": "1"}')
    mirror.cache("config.json", "tokenizer.json", "chat_template.jinja")
    mirror.refuse_connections()
    process = mirror.python(ENCODE, HF_HUB_OFFLINE=offline)
    assert process.returncode == 0
    assert "has no tokenizer_config.json, special_tokens_map.json, added_tokens.json, add" in process.stderr
    assert "chat_template.jinja" not in process.stderr


@pytest.mark.parametrize(
    "headers", [{}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}], ids=["mirror", "hub"]
)
def test_a_file_that_is_known_to_be_absent_gives_no_warning_offline(mirror, headers):
    mirror.error_headers = headers
    mirror.assert_built(mirror.zoo())
    process = mirror.zoo(HF_HUB_OFFLINE="1")
    mirror.assert_built(process)
    assert "assuming" not in process.stderr


def test_a_file_that_reaches_a_mirror_late_is_fetched(mirror):
    mirror.assert_built(mirror.zoo())
    (mirror.folder / "generation_config.json").write_text('{"repetition_penalty": 1.5}')
    mirror.assert_built(mirror.zoo())


def test_a_mirror_may_answer_403_for_a_missing_file(mirror):
    mirror.missing_status = 403
    for _ in ("downloaded", "cached"):
        process = mirror.zoo()
        mirror.assert_built(process)
        assert "has no generation_config.json, adapter_config.json, since" in process.stderr
    (mirror.folder / "config.json").unlink()
    assert mirror.python(ENCODE, HF_HOME=str(mirror.scratch / "other cache")).stdout == "[7]\n"


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
def test_a_gated_model_is_reported_as_gated(mirror, name):
    mirror.statuses = {name: 403}
    mirror.error_headers = {"X-Error-Code": "GatedRepo"}
    mirror.assert_refused(mirror.zoo(), "maker/tiny is gated")


@pytest.mark.parametrize("cached", [(), ("config.json", "model.safetensors")], ids=["empty", "cached"])
def test_403_for_every_file_is_an_error(mirror, cached):
    mirror.cache(*cached)
    mirror.statuses = {"config.json": 403, "model.safetensors": 403}
    mirror.missing_status = 403
    mirror.assert_refused(mirror.zoo(), "if the model is gated")


def test_403_for_a_missing_file_does_not_hide_an_unsupported_setting(mirror):
    path = mirror.folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"num_beams": 2}))
    mirror.missing_status = 403
    mirror.assert_refused(mirror.zoo(), "num_beams")


def test_403_for_the_weights_is_an_error(mirror):
    mirror.statuses["model.safetensors"] = mirror.missing_status = 403
    mirror.assert_refused(mirror.zoo(), "if the model is gated")


def test_a_download_above_the_limit_on_file_size_names_the_limit(mirror):
    (mirror.folder / "model.safetensors").write_bytes(bytes(5 << 20))
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4 << 20, 4 << 20)); "
    process = mirror.python(limit + GRT, "zoo", "hf:maker/tiny", "-o", mirror.output)
    mirror.assert_refused(process, "4.0 MiB on the size of a file (`ulimit -f`)")


def test_a_limit_that_the_downloader_reports_only_in_its_message_is_named(monkeypatch):
    def download(*_, **__):
        raise RuntimeError(f"Data processing error: I/O error: File too large (os error {errno.EFBIG})")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", lambda *_, **__: None)
    with pytest.raises(grt.InputError, match="the size of a file"):
        fetch("maker/tiny", lambda find: find("model.safetensors"))
