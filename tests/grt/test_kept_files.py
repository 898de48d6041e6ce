"""A used home of release 0.1, and the files that people keep beside one, must serve for ever.

Never regenerate them: a new format gets a new folder. Their secrets guard nothing.
"""

import hashlib
import json
import shutil
import tomllib
from pathlib import Path
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
import zstandard

import grt
from cloud_recorder.server.settings import READER
from drivershim.prediction_history import History
from drivershim.rewriter.kernel_api import LINUX, KernelApi, Pause, WriteAccessor
from drivershim.rewriter.names_file import read_names
from grt.debug.timeline import read_totals
from grt.home.folder import Home
from grt.model import Model
from grt.recordings.cache import RecordingCache
from grt.sealed import Party
from grt.tee import attestation_report
from grt_trust.attestation.authority import install_endorsement, load_authority
from grt_trust.attestation.endorsement_files import installed_endorsement, parse_endorsement
from grt_trust.attestation.policy import load_policy
from grt_trust.attestation.roots import own_root
from grt_trust.boot.certificates import subject_id
from grt_trust.identity import DeviceIdentity, RecorderIdentity
from grt_trust.jobs import documents
from grt_trust.jobs.approval import Challenge

KEPT = Path(__file__).with_name("release_0_1")
RECORDING = "home/recordings/7e0ad1593c4f5096d085e2675d1e535a-mali-0.grt"
DEVICE = "30a83356a1b887d2eb62c2cd1304f86d741edb34"
AUTHORITY, ADDED = "6baf56aa4176ccd409624cf8172f1a602ac95588", "2c7d9dab307097d06380ad8272fa469c018ae15d"
X = np.linspace(-1, 1, 64, dtype=np.float32).reshape(2, 2, 4, 4)
Y = [[0.16235746, 0.08304448, 0.754598], [0.43674433, 0.06313189, 0.50012386]]  # by onnxruntime


def kept(name):
    return (KEPT / name).read_bytes()


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("GRT_HOME", str(shutil.copytree(KEPT / "home", tmp_path / "home")))
    return Home.locate()


def test_the_home_keeps_its_identities(home):
    assert (home.ensure(), home.sku, DeviceIdentity.load(home.folder).id) == (False, "g71-mp8", DEVICE)
    assert subject_id(load_authority(home.folder).certificate) == AUTHORITY
    assert RecorderIdentity.load(home.folder).id == "7dae8ffc853ee66a9d0e35f1fc57056aee9ddd1f"


def test_an_edited_policy_says_the_same(home):
    policy = load_policy(home.folder)
    assert sorted(map(subject_id, policy.devices.roots)) == [ADDED, AUTHORITY]
    assert list(map(subject_id, policy.recorders.roots)) == [AUTHORITY]
    assert (policy.denied_ids, policy.denied_measurements) == ({"d" * 40, "e" * 40}, {"f" * 64})
    assert policy.digest == json.loads(kept("report.json"))["policy"]


def test_the_homes_fuses_still_refuse_an_older_policy(home):
    older = kept("home/policy.toml").replace(b"revision = 5", b"revision = 4")
    (home.folder / "policy.toml").write_bytes(older)
    with pytest.raises(grt.TrustError, match="revision"), home.reporting():
        load_policy(home.folder)


def test_a_cached_recording_is_found_again_and_replays(home):
    """So this model must always give the same skeleton, and its shaders must run as they did."""
    with grt.Session(KEPT / "model.onnx", pin={"to": [2, 12]}, offline=True) as session:
        np.testing.assert_allclose(session.run(None, {"x": X})[0], Y, rtol=1e-4)


def test_weights_that_release_0_2_sealed_to_this_home_still_open(home):
    with grt.Session(KEPT.with_name("release_0_2") / "model.weights", offline=True) as session:
        np.testing.assert_allclose(session.run(None, {"x": X})[0], Y, rtol=1e-4)


def test_a_label_still_ties_its_recording_to_the_model(home):
    (entry,) = RecordingCache(home).entries_for(Model.load(KEPT / "model.onnx"))
    assert (entry.label.model, entry.label.shapes, entry.label.pins) == (
        "model.onnx",
        {"x": X.shape},
        ("to",),
    )


def test_a_history_is_read_whole(home):
    """Only by its owner: a recorder with other code starts a new one."""
    stored = version, owner, entries = msgspec.msgpack.decode(zstandard.decompress(kept("home/history")))
    assert version == 1 and len(entries) > 100
    assert msgspec.msgpack.decode(zstandard.decompress(History(owner, home.read_history()).dump())) == stored


def test_an_update_certificate_installs(home):
    install_endorsement(home.folder, parse_endorsement(kept("update.json")))
    attested = json.loads(kept("report.json"))["measurement"]
    for measurement in ("a" * 64, "b" * 64, attested):
        assert installed_endorsement(home.folder, measurement, own_root(home.folder))


def test_a_report_proves_all_that_it_spells_out(home):
    stated = json.loads(kept("report.json"))
    facts = attestation_report.verify(home, kept("report.json"), "a nonce")
    proved = stated.keys() - {"evidence", "warning", "format"}
    assert {key: facts[key] for key in proved} == {key: stated[key] for key in proved}


def test_a_party_remembers_whom_it_knows_its_challenge_and_its_requests(home, tmp_path, monkeypatch):
    (notes,) = (json.loads(path.read_bytes()) for path in (KEPT / "home/party/jobs").iterdir())
    monkeypatch.setattr("grt.sealed.party.time", SimpleNamespace(time=lambda: notes["asked"] + 1))
    alice, manifest = Party(), kept("job.json")
    assert alice.known() == json.loads(manifest)["parties"]
    tee, offer = alice.examine(manifest, kept("tee.report"), grt.Recording.load(KEPT / RECORDING))
    challenge = documents.decode(kept("alice.challenge"), Challenge)
    assert (tee.id, offer.manifest) == (DEVICE, challenge.manifest)
    assert offer.nonces[challenge.party] == challenge.nonce == notes["nonce"]
    assert alice.seal_inputs(manifest, [{"x": X}], tmp_path / "request") == 3


def test_a_timeline_still_belongs_to_its_recording():
    totals = read_totals(KEPT / "timeline.json")
    assert (totals.recording_sha256, totals.mode) == (
        hashlib.sha256(kept(RECORDING)).hexdigest(),
        "pipelined",
    )
    assert totals.round_trips == {"(connecting)": 4, "(mispredictions)": 0, "kernel:exit": 1}


def test_each_of_a_recorders_settings_is_taken_from_its_file_or_its_variable():
    written = tomllib.loads(kept("serve.toml").decode())
    assert written.pop("format") == 1
    variables = {f"GRT_SERVE_{name.upper()}": str(value) for name, value in written.items()}
    for settings in (
        READER.gather(("serve.toml", kept("serve.toml")), {}, {}),
        READER.gather(None, variables, {}),
    ):
        assert {name: getattr(settings, name) for name in written} == written


def test_a_names_file_means_the_same():
    assert read_names("names.toml", kept("names.toml")) == KernelApi(
        readers={"peek": 0, "reg_read": 1},
        writers={"poke": WriteAccessor(value=0, address=1), "reg_write": WriteAccessor(value=2, address=1)},
        by_offset=frozenset({"reg_read", "reg_write"}),
        delays={"pause_ns": Pause(0, 1), "pause_us": Pause(1, 10**3), "pause_ms": Pause(2, 10**6)},
        clocks={"now_ns": LINUX.clocks["ktime_get"]},
        touches_no_integers=frozenset({"take", "give", "log_line"}),
        pure=frozenset({"bank_of"}),
    )
