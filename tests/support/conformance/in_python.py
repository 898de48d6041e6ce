"""Gives the replayer in Python the calls of `grt_replay.h`, so that the same ones can drive both.

Verifying, replaying, shapes, feedback and copying are the product's own. Only whose turn it is, the checks of
arguments and the bookkeeping of sealed chunks are restated here.
"""

import contextlib
import functools
import re
from datetime import datetime
from unittest import mock

import msgspec
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from client_tee.loaded_model import EntryPoint
from client_tee.protocol.provisioning import ProvisioningRecord
from client_tee.tensor_group import TensorGroup, shaped
from gpuspec.skus import SKUS
from grt_trust import device_bound
from grt_trust.attestation import appraisal
from grt_trust.attestation.policy import ENDORSED, Peers, Policy
from grt_trust.attestation.revocations import Revocations
from grt_trust.boot.certificates import Role, issue, subject_id
from grt_trust.errors import Malformed, Refused
from replayer.interpreter import Divergence
from replayer.replay import BadIndex, Replayer
from replayer.sizes import BadShape, CheckFailed
from replayer.verify import RECORDING, open_recording, verify

MAX_CHUNK = 1 << 20


class Misuse(Exception):
    """A call is out of turn, or has an argument that is out of range."""


_HARMLESS = {BadIndex: "bad index", BadShape: "bad shape", CheckFailed: "check failed"}
_FATAL = {Malformed: "malformed", Refused: "refused", Divergence: "diverged", Misuse: "misuse"}
_FATAL[device_bound.Withheld] = "refused"


def _require(condition):
    if not condition:
        raise Misuse


def _call(method):
    @functools.wraps(method)
    def call(self, *arguments, **named):
        try:
            return "ok", method(self, *arguments, **named)
        except (*_HARMLESS, *_FATAL) as error:
            self.reason = str(error)
            if type(error) in _FATAL:
                self._become_idle()
            return (_HARMLESS | _FATAL)[type(error)], list(error.check) if hasattr(error, "check") else None

    return call


@functools.lru_cache(64)
def _certificate_of(public_key, name):
    """Stands in for the authority's certificate, of whose own signature the record has no need."""
    key = Ed25519PrivateKey.generate()
    model = issue(Role.AUTHORITY, key, None).certificate
    subject, public = x509.Name.from_bytes(name), Ed25519PublicKey.from_public_bytes(public_key)
    dates = datetime(2000, 1, 1), datetime(2001, 1, 1)
    return x509.CertificateBuilder(subject, subject, public, 1, *dates, list(model.extensions)).sign(
        key, None
    )


def _decode(provisioning):
    items = msgspec.msgpack.decode(provisioning)
    if items[0] == 1:  # Its roots end with dates.
        items[6] = [root[:2] for root in items[6]]
    return msgspec.convert(items, ProvisioningRecord)


def _policy_of(record):
    def digests(joined, size):
        return frozenset(joined[at : at + size].hex() for at in range(0, len(joined), size))

    roots = tuple(_certificate_of(root.key, root.subject) for root in record.roots)
    lists = tuple(
        Revocations(
            authority=subject_id(certificate),
            version=1,
            number=1,
            issued=root.list_issued,
            ids=digests(root.revoked_ids, 20),
            measurements=digests(root.revoked_measurements, 32),
        )
        for root, certificate in zip(record.roots, roots, strict=True)
        if root.list_issued >= 0
    )
    accepted = digests(record.measurements, 32) | ({ENDORSED} if record.accepts_endorsed else set())
    version = ".".join(map(str, record.minimum_version))
    days = (record.max_list_age + 0.5) / 86_400 if record.max_list_age >= 0 else None  # It is rounded down.
    recorders = Peers(roots, version, accepted, max_revocation_age_days_at_replay=days)
    denied = digests(record.denied_ids, 20), digests(record.denied_measurements, 32)
    return Policy(Peers(()), recorders, *denied, revocations=lists)


class PythonReplayer(contextlib.AbstractContextManager):
    """The counterpart of `CReplayer`."""

    def __init__(self, board, provisioning):
        self.board = board
        self.reason = ""
        self._device = device = _decode(provisioning)
        self._keys = device_bound.SealingKeys(device.sealing_secret, device.generation, device.generation_key)
        self._stage = "idle"
        self.recording = None

    def __exit__(self, *_):
        pass

    @property
    def is_idle(self):
        return self._stage == "idle"

    def _become_idle(self):
        if self.board.locked:
            self.board.reset()
            self.board.scrub()
            self.board.lock(False)
        self._stage = "idle"
        self.recording = None

    @_call
    def unload(self):
        if self._stage == "ready":
            with contextlib.suppress(Divergence):
                self._replayer.tear_down()
        self._become_idle()

    @_call
    def receive(self, offset, data):
        if offset == 0:
            self.unload()
            self.board.lock(True)
            self.board.reset()
            self.board.scrub()
            self._stage, self._file = "receiving", b""
        most = RECORDING.max_file_size + 1
        _require(self._stage == "receiving" and min(offset, most) == min(len(self._file), most))
        self._file += data

    @_call
    def open(self):
        _require(self._stage == "receiving")
        with mock.patch.object(appraisal, "time", mock.NonCallableMock(time=lambda: self._device.time)):
            recording = open_recording(self._file, _policy_of(self._device))
        verify(recording, self._device.device, SKUS[self._device.sku], self.board.memory)
        self._stage, self.recording = "opened", recording

    @_call
    def load(self, skeleton_hash, seal_id=None):
        _require(self._stage == "opened")
        if skeleton_hash != self.recording.skeleton_hash:
            raise Malformed("the recording was made for another model")
        self._replayer = Replayer(self.board, self.recording)
        if self._replayer.sizes:
            self._replayer.sizes.seed(int.from_bytes(self.board.random(8), "little"), 0)
        self._weights = TensorGroup(self.recording.weights, self.board.memory)
        self._seal_id, self._has_outputs = None, False
        if seal_id is not None:
            self._begin_chunks(skeleton_hash, seal_id)
        self._stage = "loading"

    def _begin_chunks(self, skeleton_hash, seal_id):
        _require(re.fullmatch("[0-9a-f]{64}", skeleton_hash))
        if not self._keys.secret:
            raise Refused("the code is revoked")
        self._hash, self._seal_id, self._sealed = skeleton_hash, seal_id, 0

    def _purpose(self):
        return f"weights {self._hash} {self._seal_id.hex()} {self._sealed}"

    @_call
    def unseal(self, data):
        _require(self._stage == "loading" and self._seal_id)
        plain = device_bound.decrypt(self._keys, self._purpose(), data)
        if not 0 < len(plain) <= min(MAX_CHUNK, self._weights.size - self._sealed):
            raise Refused("the chunk has an impossible size")
        self._weights.put(self._sealed, memoryview(plain))
        self._sealed += len(plain)

    @_call
    def set_up(self):
        _require(self._stage == "loading")
        if self._seal_id and self._sealed != self._weights.size:
            raise Refused("weights are missing")
        self._replayer.set_up()
        self._stage = "ready"

    def can_copy(self, part):
        return self._stage == "ready" and (part == "inputs" or self._has_outputs)

    def tensors(self, part):
        """The inputs or the outputs, with the shapes that they have now."""
        bindings, sizes = getattr(self.recording, part), self._replayer.sizes
        if not sizes:
            return bindings
        return list(map(shaped, bindings, sizes.input_shapes if part == "inputs" else sizes.output_shapes))

    def _group(self, part, indices, offset, size):
        if part == "weights":
            _require(self._stage == "loading")
            if self._seal_id:
                raise Refused("plain weights come among sealed ones")
            _require(not indices)
            group = self._weights
        else:
            _require(self.can_copy(part))
            tensors = self.tensors(part)
            _require(all(index < len(tensors) for index in indices))
            group = TensorGroup([tensors[index] for index in indices], self.board.memory)
        _require(offset + size <= group.size)
        return group

    @_call
    def put(self, part, tensors, offset, data):
        _require(part in ("weights", "inputs"))
        self._group(part, tensors, offset, len(data)).put(offset, memoryview(data))

    @_call
    def get(self, part, tensors, offset, size):
        _require(part in ("inputs", "outputs"))
        self._group(part, tensors, offset, size).get(offset, memoryview(data := bytearray(size)))
        return bytes(data)

    @_call
    def set_shapes(self, words):
        _require(self._stage == "ready")
        sizes, inputs = self._replayer.sizes, self.recording.inputs
        before = list(sizes.input_shapes) if sizes else None
        try:
            while words:
                _require(len(words) >= 2 and 0 <= words[0] < len(inputs) and 0 <= words[1] <= len(words) - 2)
                number, shape, words = words[0], tuple(words[2 : 2 + words[1]]), words[2 + words[1] :]
                if sizes:
                    sizes.set_input_shapes({number: shape})
                elif shape != inputs[number].shape:
                    raise BadShape(f"the shape of input {number} is fixed")
        except BadShape:
            if sizes:
                sizes.input_shapes = before
            raise

    @_call
    def seed(self, seed, run):
        _require(self._stage == "ready")
        if self._replayer.sizes:
            self._replayer.sizes.seed(seed, run)

    @_call
    def run(self, start, stop, feedback=()):
        _require(self._stage == "ready")
        self._has_outputs = False
        ends = stop in (0, *self.recording.entries, len(self.recording.layers))
        try:
            entry = EntryPoint(self._replayer, self.board.memory, 0, feedback)
            entry.layers = range(start, stop if ends else -1)
            entry.run(range(start, stop))
        except (IndexError, ValueError) as error:
            raise Misuse(error) from None
        self._has_outputs = ends

    @_call
    def output_shapes(self, room):
        _require(self.can_copy("outputs"))
        words = [word for tensor in self.tensors("outputs") for word in (len(tensor.shape), *tensor.shape)]
        _require(len(words) <= room)
        return words

    @_call
    def begin_sealing(self, skeleton_hash):
        self.unload()
        self._begin_chunks(skeleton_hash, self.board.random(16))
        self._stage = "sealing"
        return self._seal_id

    @_call
    def seal(self, data):
        _require(self._stage == "sealing" and 0 < len(data) <= MAX_CHUNK)
        with mock.patch.object(device_bound, "os", mock.NonCallableMock(urandom=self.board.random)):
            sealed = device_bound.encrypt(self._keys, self._purpose(), data)
        self._sealed += len(data)
        return sealed
