"""Downloads from a mirror on loopback, which serves files by name and has no listing."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from grt_models import language
from support.sealed import tiny_checkpoint

COMMIT = "c0" * 20
# The hub's library reads its settings once, so each use is a new process. Its pauses before retries are cut.
PRELUDE = "import sys, time; time.sleep = lambda seconds: None; "
GRT = "from grt.cli import main; sys.exit(main())"
ENCODE = "from grt.language.tokeniser import Tokeniser; print(Tokeniser('maker/tiny').encode('7'))"


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        mirror = self.server
        revision, _, name = self.path.removeprefix("/maker/tiny/resolve/").partition("/")
        mirror.asked.append((revision, name))
        if name in mirror.statuses or not (name and (mirror.folder / name).is_file()):
            self.send_response(mirror.statuses.get(name, 404))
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
            self.wfile.write(data[: len(data) // 2] if name == mirror.cut else data)

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


class Mirror(ThreadingHTTPServer):
    def __init__(self, scratch):
        super().__init__(("127.0.0.1", 0), Handler)
        self.scratch, self.folder = scratch, tiny_checkpoint(scratch / "served", "llama")
        self.output, self.asked, self.statuses, self.cut = scratch / "model.onnx", [], {}, None

    def python(self, code, *arguments, **variables):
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

    def assert_built(self, done):
        assert done.returncode == 0, done.stderr
        assert self.output.read_bytes() == language.build(self.folder).SerializeToString()
        self.output.unlink()

    def assert_refused(self, done, cause):
        assert done.returncode == 2 and cause in done.stderr and "Traceback" not in done.stderr, done.stderr
        assert not self.output.exists()


@pytest.fixture
def mirror(tmp_path):
    with Mirror(tmp_path) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_just_the_named_files_of_one_commit_are_fetched_and_then_serve_offline(mirror):
    (mirror.folder / "model.safetensors").rename(mirror.folder / "part.safetensors")
    (mirror.folder / "model_old.safetensors").write_text("stale")
    (mirror.folder / "model.safetensors.index.json").write_text('{"weight_map": {"all": "part.safetensors"}}')
    (mirror.folder / "generation_config.json").write_text('{"repetition_penalty": 1.5}')
    mirror.assert_built(mirror.zoo())
    files = [(revision, name) for revision, name in mirror.asked if revision]
    assert files[0] == ("main", "config.json")
    assert {revision for revision, name in files if name != "config.json"} == {COMMIT}
    assert "model_old.safetensors" not in dict(files).values()
    mirror.assert_built(mirror.zoo(HF_HUB_OFFLINE="1"))


def test_a_tokeniser_comes_with_its_template_and_special_tokens(mirror):
    (mirror.folder / "chat_template.jinja").write_text("{{ bos_token }} {{ messages[0].content }}")
    (mirror.folder / "special_tokens_map.json").write_text('{"bos_token": "1"}')
    assert mirror.python(ENCODE).stdout == "[1, 7]\n"
    assert not any("safetensors" in name for _, name in mirror.asked)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "t5"}, "only gpt2 and llama"),
        ({"hidden_size": 16384}, "smaller"),
        ({"num_beams": 2}, "num_beams"),
    ],
)
def test_a_model_is_refused_before_its_weights_are_asked_for(mirror, change, cause):
    path = mirror.folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    mirror.assert_refused(mirror.zoo(), cause)
    assert not any("safetensors" in name for _, name in mirror.asked)


def test_a_cut_download_is_an_error_and_spoils_nothing(mirror):
    mirror.cut = "model.safetensors"
    mirror.assert_refused(mirror.zoo(), "cannot download model.safetensors of maker/tiny")
    mirror.assert_refused(mirror.zoo(HF_HUB_OFFLINE="1"), "the hub cannot be reached")
    mirror.cut = None
    mirror.assert_built(mirror.zoo())


def test_a_file_that_the_hub_fails_to_give_does_not_count_as_absent(mirror):
    mirror.statuses["generation_config.json"] = 503
    mirror.assert_refused(mirror.zoo(), "cannot download generation_config.json")


def test_an_unknown_name_is_refused(mirror):
    mirror.assert_refused(mirror.zoo("maker/other"), "check its name")
