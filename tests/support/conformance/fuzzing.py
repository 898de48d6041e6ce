"""Makes a random case from a seed: a file that is altered and signed again, a policy, and calls on it."""

import functools
import json
import random
import struct
from datetime import UTC, datetime, timedelta

import msgspec

from client_tee.protocol.provisioning import NO_KEYS
from gpuspec.skus import SKUS
from grt_trust import device_bound
from grt_trust.attestation.authority import sign_endorsement
from grt_trust.attestation.policy import ENDORSED
from grt_trust.boot.certificates import Role
from grt_trust.boot.dice import BootMode
from grt_trust.boot.keys import key_id
from grt_trust.os.compression import deflate, inflate
from simgpu.gpu import SimulatedGpu
from support import hostile
from support.conformance import in_c, signing, vectors
from support.conformance.boards import BASE, Board, Simulator, ToyGpu
from support.conformance.cases import Recorder
from support.conformance.random_bodies import EDGES, SKELETON_HASH, RandomBody, body
from support.conformance.signing import AUTHORITY, CODE, DAY, HONEST, NOW, STRANGER

_MEMORIES = [(BASE, 4 << 20)] * 6 + [(BASE + 0x3000, (4 << 20) + 0x1000), (1 << 32, 2 << 30)]
_MAX_TENSOR = 1 << 20  # Larger ones are not copied, which would only be slow.


def altered_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 1, 2, 4))):
        at, kind = rng.randrange(len(data) + 1), rng.randrange(6)
        if kind == 0:
            del data[at : at + rng.choice((1, 1, 2, 8, len(data)))]
        elif kind == 1:
            data[at:at] = rng.choice((rng.randbytes(1), b" ", b"\0", b"0", data[at : at + rng.randrange(20)]))
        elif data and kind == 2:
            data[at - 1] = rng.choice((rng.randrange(256), rng.randrange(0xC0, 0xE0)))
        elif data:
            data[at - 1] = (
                rng.choice((data[at - 1] ^ 1 << rng.randrange(8), data[at - 1] + 1, data[at - 1] - 1)) % 256
            )
    return bytes(data)


def encode_loosely(value, rng, error_rate):
    """Encodes MessagePack in any of its widths, and at times with an item or a key too many or too few."""

    def head(size, short, wide):
        forms = [bytes([first]) + size.to_bytes(width) for first, width in wide if size < 1 << 8 * width]
        return rng.choice(forms + ([bytes([short[0] + size])] if size < short[1] else []))

    def encode(value):
        if isinstance(value, list | dict):
            items = (
                [[key, each] for key, each in value.items()]
                if isinstance(value, dict)
                else [[each] for each in value]
            )
            if rng.random() < error_rate * (20 if isinstance(value, dict) else 1):
                items = items[:-1] if rng.random() < 0.5 else items + items[-1:]
            forms = (
                ((0x80, 16), ((0xDE, 2), (0xDF, 4)))
                if isinstance(value, dict)
                else ((0x90, 16), ((0xDC, 2), (0xDD, 4)))
            )
            return head(len(items), *forms) + b"".join(encode(each) for item in items for each in item)
        if isinstance(value, str):
            return head(len(value), (0xA0, 32), ((0xD9, 1), (0xDA, 2), (0xDB, 4))) + value.encode()
        if isinstance(value, bytes):
            return head(len(value), (0, 0), ((0xC4, 1), (0xC5, 2), (0xC6, 4))) + value
        forms = [msgspec.msgpack.encode(value)]
        for power in range(4) if type(value) is int else ():
            if 0 <= value < 1 << (8 << power):
                forms.append(bytes([0xCC + power]) + value.to_bytes(1 << power))
            if -1 <= value >> (8 << power) - 1 <= 0:
                forms.append(bytes([0xD0 + power]) + value.to_bytes(1 << power, signed=True))
        return rng.choice(forms)

    return encode(value)


def altered_der(data, rng):
    """Alters one element at any depth, inside octet strings too, and keeps the lengths around it right."""
    elements, at = [], 0
    while at + 2 <= len(data):
        width = data[at + 1] - 0x80 if data[at + 1] > 0x80 else 0
        size = int.from_bytes(data[at + 2 : at + 2 + width]) if width else data[at + 1]
        elements.append((data[at], data[at + 2 + width :][:size]))
        at += 2 + width + size
    if at != len(data) or not elements:
        return altered_bytes(data, rng)
    encoded = [signing.der(*element) for element in elements]
    number = rng.choice((rng.randrange(len(elements)), rng.randrange(len(elements)), len(elements) - 1))
    tag, contents = elements[number]
    if rng.random() < 0.88:
        encoded[number] = signing.der(tag, altered_der(contents, rng))
    else:
        padded = bytes([tag, 0x82]) + len(contents).to_bytes(2) + contents
        others = b"", 2 * encoded[number], padded, b"\1\1\xff" + encoded[number], encoded[number] + b"\5\0"
        encoded[number] = rng.choice(
            (*others, signing.der(rng.choice((2, 4, 12, 19, 23, 24, 0x31)), contents))
        )
    return b"".join(encoded)


def _dates(rng):
    near = datetime.fromtimestamp(NOW, UTC).replace(tzinfo=None) + timedelta(seconds=rng.randint(-1, 1))
    far = datetime(
        rng.choice((1950, 2000, 2024, 2049, 2050, 2100, 2400, 9998)), rng.choice((1, 2, 3, 12)), 28
    )
    far += timedelta(seconds=rng.randrange(4 * 86400))
    return sorted((rng.choice((near, far)), rng.choice((near, far, datetime(9999, 1, 1)))))


def _random_version(rng):
    return ".".join(rng.choices(("0", "1", "1", "2", "02", "10", "999999999"), k=rng.randint(1, 4)))


def _saved(update, rng):
    """Returns JSON in another layout and encoding, and at times with a key repeated or a byte changed."""
    items = list(json.loads(update).items())
    items = rng.sample(items, len(items)) if rng.random() < 0.8 else rng.choices(items, k=rng.randint(4, 7))
    text = (
        "{" + ",".join(json.dumps(dict([item]), indent=rng.choice((None, 1)))[1:-1] for item in items) + "}"
    )
    encoded = text.encode(rng.choice(("utf-8", "utf-8", "utf-8-sig", "utf-16")))
    return altered_bytes(encoded, rng) if rng.random() < 0.5 else encoded


@functools.cache
def _keys_with_short_serial_numbers():
    return [name for name in map(str, range(600)) if key_id(signing.key(name).public_key()).startswith("00")]


def _random_endorsement(rng):
    listed = [*(f"{number:064x}" for number in range(rng.choice((0, 1, 31, 32)))), CODE.measurement]
    listed = tuple(listed[: rng.choice((1, 40, 40))])
    expires = rng.choice((None, _dates(rng)[0].replace(tzinfo=UTC)))
    generations = (1,) * len(listed) if rng.random() < 0.1 else ()
    update = sign_endorsement(rng.choice((AUTHORITY, AUTHORITY, STRANGER)), listed, expires, generations)
    if rng.random() < 0.4:
        time = altered_bytes(b"2030-01-31T23:59:59Z", rng).decode("latin-1")
        update = msgspec.structs.replace(
            update, **rng.choice(({"version": rng.randrange(4)}, {"expires": time}))
        )
        if rng.random() < 0.8:
            update = msgspec.structs.replace(update, signature=AUTHORITY.key.sign(update.statement()))
    return update


def _random_signer(rng):
    """Returns a signer that differs from the honest one, and the time at which to judge it."""
    kind, place = rng.choice((*range(12), 7)), rng.randrange(4)
    if kind < 5:
        return HONEST.rewritten(place, lambda part: (altered_der if kind else altered_bytes)(part, rng)), NOW
    if kind == 5:
        return HONEST.replacing(place, altered_der(HONEST.chain[place], rng)), NOW
    if kind == 6:
        dates = _dates(rng)
        now = int(rng.choice(dates).replace(tzinfo=UTC).timestamp()) + rng.randint(-1, 1)
        return HONEST.redated(place, *dates), now
    if kind == 7:
        update = _random_endorsement(rng)
        return signing.signer(update=None if rng.random() < 0.1 else _saved(update.encode(), rng)), NOW
    if kind == 8:
        config = b'{"version":"%s"}' % _random_version(rng).encode()
        config = rng.choice((config, altered_bytes(config, rng), config[:-1] + b',"sku":"x"}'))
        return signing.signer(main=signing.MAIN_LAYER._replace(config=config)), NOW
    if kind == 9:
        name, layer = rng.choice((("boot", signing.BOOT_LAYER), ("main", signing.MAIN_LAYER)))
        changes = {
            "mode": rng.choice(list(BootMode)),
            "code": bytes(64),
            "code_descriptor": b"x",
            "config": bytes(200),
        }
        return signing.signer(
            **{name: rng.choice((None, *(layer._replace(**{k: v}) for k, v in changes.items())))}
        ), NOW
    if kind == 10:
        changes = {"authority": STRANGER, "machine": rng.choice(list(Role)), "leaf": rng.choice(list(Role))}
        return signing.signer(**dict([rng.choice(list(changes.items()))])), NOW
    return signing.signer(leaf_key=rng.choice(_keys_with_short_serial_numbers())), NOW


def _random_policy(rng):
    ids = [key_id(key.public_key()) for key in HONEST.keys]
    redated = signing.redated(AUTHORITY.certificate, AUTHORITY.key, *_dates(rng))
    roots = rng.sample((AUTHORITY.certificate, STRANGER.certificate, redated), rng.randint(0, 3))
    changes = {
        "roots": roots,
        "minimum": _random_version(rng),
        "accepted": rng.sample((ENDORSED, CODE.measurement, "0" * 64), rng.randint(0, 2)),
        "denied_ids": rng.sample((*ids, "0" * 40, "1" * 40, "f" * 40), 2),
        "denied_code": rng.sample((CODE.measurement, "0" * 64, "f" * 64), 2),
    }
    return dict(rng.sample(list(changes.items()), rng.choice((0, 0, 0, 1, 2))))


def _random_revocations(rng, now):
    """Returns lists that may name the honest recorder, and are about as old or as new as is allowed."""
    days = rng.choice((None, None, 1e-9, 0.3, 7, 36_500))
    ids = [*(key_id(key.public_key()) for key in HONEST.keys), *(digit * 40 for digit in "0123456789abcdef")]
    code = [CODE.measurement, *(digit * 64 for digit in "0123456789abcdef")]
    lists = [
        signing.revocations(
            rng.sample(ids, rng.randrange(3)),
            rng.sample(code, rng.randrange(3)),
            max(0, now - rng.choice((0, -DAY, int((days or 1) * DAY))) + rng.randint(-1, 1)),
            authority,
        )
        for authority in rng.sample((AUTHORITY, STRANGER), rng.choice((0, 1, 2, 2)))
    ]
    return {"roots": (STRANGER.certificate, AUTHORITY.certificate), "lists": lists, "max_days": days}


def _random_keys(rng):
    return NO_KEYS if rng.random() < 0.03 else signing.sealing_keys(rng.choice((0, 0, 1, 2, 300, 4095)))


def _altered_file(rng):
    plain, kind = msgspec.msgpack.encode(body()), rng.randrange(6)
    if kind == 0:
        return altered_bytes(HONEST.sign(plain), rng)
    if kind == 1:
        signed = HONEST.sign(plain)[:-64]
        return HONEST.sign_raw(altered_bytes(signed[:20], rng) + signed[20:])
    if kind == 2:
        return HONEST.sign(plain)[: rng.randrange(100)]
    if kind == 3:
        chain = signing.Signer(
            (HONEST.chain[0], *rng.choices(HONEST.chain, k=rng.randrange(5))), ()
        ).encoded_chain
        return HONEST.sign(plain, chain=rng.choice((chain, altered_bytes(HONEST.encoded_chain, rng))))
    frame = deflate(plain)
    huge = b"\x28\xb5\x2f\xfd\xa0" + struct.pack("<I", (48 << 20) + 1) + frame[7:]
    return HONEST.sign(
        plain, frame=rng.choice((altered_bytes(frame, rng), frame + frame, huge, deflate(b"")))
    )


@functools.cache
def _real_body(name):
    """Returns the body of a vector that the recorder has made, as if for the vectors' own device."""
    file = (vectors.FOLDER / f"{name}.recording").read_bytes()
    frame = file[16 + int.from_bytes(file[12:16], "little") : -64]
    changes = {"device": signing.DEVICE, "stack_measurement": CODE.measurement}
    return msgspec.msgpack.encode(msgspec.msgpack.decode(inflate(frame, 1 << 20)) | changes)


def random_case(seed):
    rng = random.Random(seed)
    base, size = rng.choice(_MEMORIES)
    gpu, kind = ToyGpu(rng.randrange(1 << 20), size, base), rng.random()
    keys = _random_keys(rng)
    if kind < 0.25:
        signer, now = _random_signer(rng) if rng.random() < 0.7 else (HONEST, NOW)
        revocations = _random_revocations(rng, now) if signer is HONEST or rng.random() < 0.1 else {}
        record = signing.provisioning(now=now, keys=keys, **revocations | _random_policy(rng))
        file = signer.sign(msgspec.msgpack.encode(body()))
    elif kind < 0.3:
        record, file = signing.provisioning(keys=keys), _altered_file(rng)
    else:
        sku, error_rate = (
            rng.choice(list(SKUS)),
            rng.choice((0, 0, 0, 0.001, 0.003, 0.003, 0.01, 0.01, 0.03, 0.1)),
        )
        if kind < 0.32:
            sku, encoded = "g71-mp8", _real_body(rng.choice(("release-0-1", "settled-recording")))
            timing = rng.choice(("steady", "erratic"))
            gpu = Simulator(SimulatedGpu(SKUS[sku], 64 << 20, seed=rng.randrange(1000), timing=timing))
        elif rng.random() < 0.2:
            encoded = encode_loosely(RandomBody(rng, base, size, sku, 0).make(), rng, error_rate / 4)
        else:
            encoded = msgspec.msgpack.encode(RandomBody(rng, base, size, sku, error_rate).make())
        if (change := rng.random()) < 0.15:
            encoded = altered_bytes(encoded, rng)
        elif change < 0.3:
            encoded = _altered_structure(encoded, rng)
        record = signing.provisioning(sku, keys=keys)
        file = HONEST.sign(encoded, version=rng.choice((*[2] * 30, 0, 1, 1, 1, 3)))
    if keys == signing.sealing_keys(0) and rng.random() < 0.2:
        record = signing.as_version_1(record, rng.choices((-1 << 30, 0, NOW, 1 << 37), k=2))
    recorder = Recorder(gpu, record)
    _RandomCalls(recorder, rng, file, keys.generation).make()
    return recorder.case


def check_under_strain(case, library, seed):
    """Gives the replayer in C a tight arena, a failing board or a bad record. Python has none of these."""
    rng = random.Random(seed)
    record, strain = case["provisioning"], {}
    if (kind := rng.randrange(4)) == 0:
        record = rng.choice((altered_bytes, _altered_structure))(record, rng)
    elif kind == 1:
        strain["failing"] = rng.choice(in_c.FALLIBLE)
    else:  # The replayer takes about 35 KB, and zstd 256 KiB more while the file is there.
        strain["arena_size"] = rng.choice((34_000, 38_000, 298_000, 302_000, 550_000)) + rng.randrange(6000)
    board = Board(ToyGpu(seed, case["memory_size"], case["memory_base"]))
    with in_c.CReplayer(library, board, record, **strain) as replayer:
        for call in case["calls"] if replayer.has_started else ():
            status, _ = getattr(replayer, call["call"])(**call["arguments"])
            if call["call"] == "open" and status == "ok" and strain:
                assert call["outcome"]["status"] == "ok", "strain has made it accept a file"
            assert replayer.is_idle or status not in ("malformed", "refused", "diverged", "misuse")
        assert not board.locked


def _altered_structure(encoded, rng):
    try:
        return hostile.altered(encoded, rng, rng.randint(1, 3))
    except OverflowError:  # Flipping a bit of the least integer leaves MessagePack's range.
        return encoded


class _RandomCalls:
    """Mostly makes the call that is due, with fitting arguments, and at times any call with any."""

    def __init__(self, recorder, rng, file, generation):
        self._call, self._rng, self._file, self._generation = recorder, rng, file, generation
        self._replayer = recorder.replayer
        self._error_rate = rng.choice((0, 0, 0.01, 0.05))

    def _errs(self):
        return self._rng.random() < self._error_rate

    def _or_edge(self, good, bits=64):
        if not self._errs():
            return good
        return self._rng.choice((self._rng.choice(EDGES), good + 1, good - 1)) % (1 << bits)

    def _hash(self, good):
        return self._rng.choice(("6" * 64, "G" * 64)) if self._errs() or len(good) != 64 else good

    def make(self):
        steps = [self._seal] if self._rng.random() < 0.05 else []
        steps += [self._receive, self._open, self._load, self._set_up]
        steps += self._rng.choices(
            (self._infer, self._infer, self._seed, self._get), k=self._rng.randint(1, 8)
        )
        steps += [self._receive, self._open] if self._rng.random() < 0.05 else []
        for step in steps:
            if self._errs():
                self._rng.choice((*steps, self._stray))()
            step()
            if self._replayer.is_idle and self._rng.random() < 0.95:
                break
        self._call("unload")

    def _stray(self):
        calls = {
            "receive": {"offset": self._rng.choice(EDGES) % (1 << 64), "data": b"x"},
            "unseal": {"data": bytes(70)},
            "seal": {"data": b"x"},
            "put": {
                "part": self._rng.choice(("weights", "inputs", "none")),
                "tensors": [],
                "offset": 0,
                "data": b"",
            },
            "get": {"part": self._rng.choice(("outputs", "none")), "tensors": [0], "offset": 0, "size": 1},
            "output_shapes": {"room": 100},
            "set_shapes": {"words": []},
            "run": {"start": 0, "stop": 0, "feedback": []},
            "unload": {},
        }
        name = self._rng.choice(list(calls))
        self._call(name, **calls[name])

    def _seal(self):
        self._call("begin_sealing", skeleton_hash=self._hash(SKELETON_HASH))
        for _ in range(self._rng.randrange(4)):
            size = self._rng.choice((0, 1 << 20, (1 << 20) + 1)) if self._errs() else self._rng.randint(1, 99)
            self._call("seal", data=self._rng.randbytes(size))

    def _receive(self):
        cut = self._rng.choice((0, 1, len(self._file), self._rng.randint(0, len(self._file))))
        self._call("receive", offset=0, data=self._file[:cut])
        self._call("receive", offset=self._or_edge(cut), data=self._file[cut:])

    def _open(self):
        self._call("open")

    def _set_up(self):
        self._call("set_up")

    def _seed(self):
        self._call(
            "seed",
            seed=self._rng.choice((None, self._rng.getrandbits(64))),
            run=self._rng.choice(EDGES) % (1 << 64),
        )

    def _load(self):
        rng, recording = self._rng, self._replayer.recording
        name = self._hash(recording.skeleton_hash if recording else SKELETON_HASH)
        seal_id = rng.randbytes(16) if rng.random() < 0.3 else None
        self._call("load", skeleton_hash=name, seal_id=seal_id)
        total = min(sum(binding.size for binding in recording.weights), _MAX_TENSOR) if recording else 0
        total, offset = max(total + self._errs() - self._errs(), 0), 0
        while offset < total and not self._replayer.is_idle:
            data = rng.randbytes(rng.randint(1, total - offset))
            if bool(seal_id) == self._errs():
                self._call(
                    "put", part="weights", tensors=[0] * self._errs(), offset=self._or_edge(offset), data=data
                )
            else:
                purpose = f"weights {name} {(seal_id or b'').hex()} {self._or_edge(offset)}"
                plain = rng.choice((b"", bytes((1 << 20) + 1))) if self._errs() else data
                own = self._generation
                generation = min(own + 1, 4095) if self._errs() else rng.choice((0, own // 2, own))
                chunk = device_bound.encrypt(signing.sealing_keys(generation), purpose, plain)
                if self._errs():
                    chunk = altered_bytes(chunk[: rng.choice((12, 99))], rng) + chunk[rng.choice((12, 99)) :]
                self._call("unseal", data=chunk)
            offset += len(data)

    def _span(self, part):
        """Picks some tensors and a range in them."""
        tensors = self._replayer.tensors(part) if self._replayer.can_copy(part) else []
        indices = self._rng.choices(range(len(tensors)), k=self._rng.randint(0, 3)) if tensors else []
        total = min(sum(tensors[index].size for index in indices), _MAX_TENSOR)
        offset = self._rng.choice((0, self._rng.randint(0, total)))
        size = self._rng.choice((total - offset, self._rng.randint(0, total - offset))) + self._errs()
        indices = [self._or_edge(index, 32) for index in indices]
        return {"part": part, "tensors": indices, "offset": self._or_edge(offset)}, size

    def _get(self):
        has_outputs = self._replayer.can_copy("outputs") or self._errs()
        arguments, size = self._span(
            self._rng.choice(("inputs", "outputs", "outputs")) if has_outputs else "inputs"
        )
        self._call("get", **arguments, size=size)
        if has_outputs:
            self._call("output_shapes", room=self._rng.randrange(9) if self._errs() else 300)

    def _set_shapes(self, recording):
        rng, table, words = self._rng, recording.size_table, []
        ranges = table.layout.input_ranges if table else ()
        sizes = [rng.choice((low, low, min(high, low + 1), min(high, low + 1), high)) for low, high in ranges]
        for number, axes in enumerate(
            table.layout.inputs if table else [each.shape for each in recording.inputs]
        ):
            shape = [sizes[-axis - 6] if axis < 0 else axis for axis in axes] + [1] * 13 * self._errs()
            words += [number, len(shape), *(size ^ (rng.random() < 0.02) for size in shape)]
        words = [(self._or_edge(word) + (1 << 63)) % (1 << 64) - (1 << 63) for word in words]
        self._call("set_shapes", words=words[: len(words) - self._errs()])

    def _infer(self):
        rng, recording = self._rng, self._replayer.recording
        if not recording:
            return
        if rng.random() < 0.8:
            self._set_shapes(recording)
        arguments, size = self._span("inputs")
        self._call("put", **arguments, data=rng.randbytes(size))
        pairs = [
            [self._or_edge(source, 32), self._or_edge(target, 32)]
            for target, fed in enumerate(recording.inputs)
            for source, output in enumerate(recording.outputs)
            if (output.dtype == fed.dtype and (recording.size_table or output.size == fed.size))
            or self._errs()
        ]
        if not self._errs():
            pairs = list({target: [source, target] for source, target in pairs}.values())
        is_small = all(output.size <= _MAX_TENSOR for output in recording.outputs)
        feedback = rng.sample(pairs, rng.randint(0, min(len(pairs), 3))) if is_small else []
        layers = rng.choice(recording.entry_layers)
        stops = sorted({layers.stop, rng.choice((layers.stop, rng.randint(layers.start, layers.stop)))})
        for start, stop in zip([layers.start, *stops], stops, strict=False):
            outcome = self._call(
                "run", start=self._or_edge(start, 32), stop=self._or_edge(stop, 32), feedback=feedback
            )
            if outcome["status"] != "ok" and not self._errs():
                break
        self._get()
