import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cloud_recorder.server.settings import READER, RecorderSettings
from grt_trust.errors import Malformed


def of_file(text, encoding="utf-8"):
    return READER.gather(("serve.toml", text.encode(encoding)), {}, {})


def test_a_flag_beats_the_environment_which_beats_the_file():
    file = ("serve.toml", b"format = 1\nworkers = 1\nqueue = 1\nport = 1\n")
    environment = {"GRT_SERVE_WORKERS": "2", "GRT_SERVE_QUEUE": " 2 ", "GRT_SERVE_NODES": "", "PORT": "9"}
    assert READER.gather(file, environment, {"workers": "3"}) == RecorderSettings(workers=3, queue=2, port=1)


def test_a_list_of_paths_comes_from_any_source_and_the_last_one_wins():
    assert of_file('history = ["a:b", "c"]').history == ("a:b", "c")
    assert of_file('driver_plugin = "a:b"').driver_plugin == ("a:b",)
    environment = {"GRT_SERVE_HISTORY": "a:b:"}
    assert READER.gather(("serve.toml", b'history = ["c"]'), environment, {}).history == ("a", "b")
    assert READER.gather(None, environment, {"history": ["d:e", "f"]}).history == ("d:e", "f")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_however_it_was_saved(encoding):
    assert of_file('host = "::"\r\nidle_seconds = 7.5\r\n', encoding) == RecorderSettings(
        host="::", idle_seconds=7.5
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("worker = 3", "no setting worker in serve.toml"),
        ("[serve]\nworkers = 3", "no setting serve"),
        ("workers = 0", "workers in serve.toml must be an integer from 1 to 1024, not 0"),
        ("workers = 1.5", "an integer"),
        ("workers = true", "an integer"),
        ('workers = "3"', "an integer"),
        ("idle_seconds = nan", "a number from 3"),
        ("workers = 1\nworkers = 2", "not TOML"),
        ("history = [1]", "history in serve.toml must be a list of up to 64 paths"),
        ("format = 2", "upgrade grt"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(text, cause):
    with pytest.raises(Malformed, match=cause):
        of_file(text)


def test_a_bad_variable_or_flag_is_named(device):
    assert "GRT_SERVE_WORKER" in device.refusal(2, "serve", GRT_SERVE_WORKER="3")
    assert "--queue-seconds must be a number from 0.1 to 600, not 'soon'" in device.refusal(
        2, "serve", "--queue-seconds", "soon"
    )
    assert "missing.toml" in device.refusal(2, "serve", GRT_SERVE_CONFIG="missing.toml")


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.sampled_from(list(READER.fields)), st.text(max_size=8) | st.from_regex(r"\A-?\d{1,6}(\.\d)?\Z"))
def test_any_text_gives_valid_settings_or_a_refusal(name, text):
    for read in (lambda: READER.gather(None, {}, {name: text}), lambda: of_file(f"{name} = {text}")):
        try:
            chosen = read()
        except Malformed as error:
            assert str(error).isprintable()
        else:
            assert msgspec.convert(msgspec.to_builtins(chosen), RecorderSettings) == chosen
