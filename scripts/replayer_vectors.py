"""Writes the test vectors that hold every replayer to docs/formats.md.

python scripts/replayer_vectors.py [FOLDER]

The verdicts, and the results that matter, are stated here. The replayer in Python supplies the accesses and
the digests of memory, and this fails if it reaches another verdict.
"""

import json
import shutil
import struct
import sys
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

import msgspec
import zstandard

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from client_tee.protocol.provisioning import NO_KEYS, encode_record
from gpuspec.skus import SKUS
from grt_trust import device_bound
from grt_trust.attestation.authority import sign_endorsement
from grt_trust.boot.certificates import Role
from grt_trust.boot.dice import BootMode
from grt_trust.boot.keys import key_id
from grt_trust.identity import DeviceIdentity
from replayer.expressions import OPERATORS
from simgpu.gpu import SimulatedGpu
from support import hostile
from support.conformance import signing, vectors
from support.conformance.boards import BASE, Simulator, ToyGpu
from support.conformance.cases import Recorder
from support.conformance.random_bodies import SIZE_TABLE, SKELETON_HASH, STATUS, TENSORS, body, store
from support.conformance.signing import (
    AUTHORITY,
    CODE,
    DAY,
    HONEST,
    MAIN_LAYER,
    NOW,
    STRANGER,
    provisioning,
    revocations,
    sealing_keys,
    signer,
)

SIZE = 8 << 20
END = BASE + SIZE
ROOT, LEVEL_1, LEVEL_2, LEVEL_3, PAGE = (BASE + 0x1000 * number for number in range(5))
TABLE, READ_WRITE, READ_ONLY, BLOCK = 0x403, 0x443, 0x4C3, 0x441
TRANSTAB, AS_COMMAND, TRANSCFG = 0x2440, 0x2458, 0x2470
UPDATE = [3, AS_COMMAND, 1]
KEPT = ToyGpu.KEPT
TENSOR = BASE + TENSORS

# Most vectors are signed by a recorder without an update certificate, which keeps their files small.
LISTED = signer(update=None)
LISTING = provisioning(accepted=(CODE.measurement,))
encode = msgspec.msgpack.encode
PLAIN = encode(body())
cases = {}


class Case:
    """Opens a file, and then makes calls that must end as stated."""

    def __init__(self, name, file, verdict="ok", record=LISTING, gpu=None):
        assert name not in cases
        self._name, self._recorder = name, Recorder(gpu or ToyGpu(1, SIZE), record)
        cases[name] = self._recorder.case
        if file is not None:
            self("receive", offset=0, data=LISTED.sign(encode(file)) if isinstance(file, dict) else file)
            self("open", verdict)

    def __call__(self, call, status="ok", gives=None, **arguments):
        outcome = self._recorder(call, **arguments)
        assert outcome["status"] == status, (self._name, call, outcome, self._recorder.replayer.reason)
        assert gives is None or outcome["result"] == gives, (self._name, call, outcome)
        return self

    @property
    def recording(self):
        return self._recorder.replayer.recording

    def set_up(self, status="ok"):
        return self("load", skeleton_hash=SKELETON_HASH)("set_up", status)

    def run(self, start, stop, status="ok", feedback=(), gives=None):
        return self("run", status, gives, start=start, stop=stop, feedback=list(feedback))


def setup(*actions, **changes):
    return body(setup=["set-up", 0, list(actions)], **changes)


def layers(*each):
    return [["a layer", 1, list(actions)] for actions in each]


def entry(table, value, index=0):
    return [11, table + 8 * index, struct.pack("<Q", value)]


def tables(leaf=PAGE | READ_WRITE, legacy=False):
    links = [entry(ROOT, LEVEL_1 | TABLE), entry(LEVEL_1, LEVEL_2 | TABLE), entry(LEVEL_2, LEVEL_3 | TABLE)]
    latch = [[3, TRANSTAB, ROOT | 7]] if legacy else [[3, TRANSCFG, 6], [3, TRANSTAB, ROOT]]
    return [*links, entry(LEVEL_3, leaf), *latch, UPDATE]


def poll(*steps):
    return [10, [7, [], []], list(steps)]


def nested(depth):
    return [9, 1, [nested(depth - 1)], []] if depth else [8]


def sum_of(operations):
    return [1, "add", sum_of(operations - 1), 1] if operations else 0


def pad_serial_number(part):
    """Gives the length of a certificate's serial number two bytes, where DER allows only one."""
    return signing.der(0x30, part[4:10] + b"\x81" + part[10:])


def files():
    good, frame = LISTED.sign(PLAIN), zstandard.compress(PLAIN)
    Case("least-recording", good).set_up().run(0, 0)("unload")
    Case("version-1", LISTED.sign(PLAIN, version=1))
    cut_chain = LISTED.encoded_chain[: -len(LISTED.chain[3]) - 2]
    for name, verdict, file in (
        ("another-magic", "malformed", b"GRT-ATT\n" + good[8:100]),
        ("too-short", "refused", good[:79]),
        ("later-version", "malformed", LISTED.sign(PLAIN, version=3)),
        ("settled-in-version-1", "malformed", LISTED.sign(encode(body(settled=True)), version=1)),
        ("chain-past-the-end", "refused", good[:200]),
        ("altered-body", "refused", good[:-70] + bytes([good[-70] ^ 1]) + good[-69:]),
        ("signature-of-another-body", "refused", LISTED.sign(encode(body(settled=True)))[:-64] + good[-64:]),
        ("three-certificates", "refused", LISTED.sign(PLAIN, chain=cut_chain)),
        ("byte-after-the-chain", "refused", LISTED.sign(PLAIN, chain=LISTED.encoded_chain + b"\0")),
        ("two-frames", "refused", LISTED.sign(PLAIN, frame=frame + frame)),
        (
            "undeclared-size",
            "refused",
            LISTED.sign(b"", frame=zstandard.ZstdCompressor(write_content_size=False).compress(PLAIN)),
        ),
        ("body-over-48-mib", "refused", LISTED.sign(bytes((48 << 20) + 1))),
    ):
        Case(name, file, verdict)


def chains():
    now, second = datetime.fromtimestamp(NOW, UTC).replace(tzinfo=None), timedelta(seconds=1)
    stale_root = signing.redated(AUTHORITY.certificate, AUTHORITY.key, datetime(2001, 1, 1), now - second)
    other_code = sign_endorsement(AUTHORITY, ("0" * 64,))
    stretched = msgspec.structs.replace(other_code, measurements=(CODE.measurement,))
    update = signing.ENDORSEMENT.encode()
    saved = json.dumps(json.loads(update), indent=1, sort_keys=True).replace("/", "\\/").encode("utf-16")
    unused_bit = LISTED.chain[3][:-65] + b"\1" + LISTED.chain[3][-64:]
    leap_day = LISTED.redated(3, now, datetime(2400, 2, 29))
    debug = {"mode": BootMode.DEBUG}
    for name, verdict, recorder, policy in (
        ("endorsed", "ok", HONEST, {}),
        ("stale-root", "ok", HONEST, {"roots": (stale_root,)}),
        ("unknown-authority", "refused", HONEST, {"roots": (STRANGER.certificate,)}),
        ("version-below-the-minimum", "refused", HONEST, {"minimum": "1.2.0.1"}),
        ("version-above-the-minimum", "ok", HONEST, {"minimum": "1.1.10"}),
        ("denied-leaf", "refused", HONEST, {"denied_ids": [key_id(HONEST.keys[0].public_key())]}),
        ("denied-root", "refused", HONEST, {"denied_ids": ["0" * 40, key_id(HONEST.keys[4].public_key())]}),
        ("denied-code", "refused", HONEST, {"denied_code": [CODE.measurement]}),
        ("endorsed-but-not-listed", "refused", HONEST, {"accepted": ["0" * 64]}),
        ("not-endorsed", "refused", LISTED, {}),
        ("other-code-endorsed", "refused", signer(update=other_code.encode()), {}),
        ("altered-endorsement", "refused", signer(update=stretched.encode()), {}),
        ("endorsement-as-it-was-saved", "ok", signer(update=saved), {}),
        (
            "endorsement-with-a-key-twice",
            "refused",
            signer(update=b'{"version":1' + update[update.index(b",") :]),
            {},
        ),
    ):
        Case(name, recorder.sign(PLAIN), verdict, provisioning(**policy))
    for name, verdict, recorder in (
        ("leap-day-of-2400", "ok", leap_day),
        (
            "leap-day-of-2100",
            "refused",
            leap_day.rewritten(3, lambda part: part.replace(b"240002", b"210002")),
        ),
        ("expired", "ok", LISTED.redated(0, datetime(2000, 2, 29), now - second)),
        ("not-valid-yet", "ok", LISTED.redated(2, now + second, datetime(2050, 1, 1))),
        ("broken-link", "refused", LISTED.replacing(1, LISTED.chain[1][:-32] + bytes(32))),
        ("signed-by-a-device", "refused", signer(update=None, machine=Role.DEVICE)),
        ("signed-by-a-channel-key", "refused", signer(update=None, leaf=Role.RECORDER_TLS)),
        ("another-serial-number", "refused", LISTED.rewritten(1, lambda part: part[:20] + b"xx" + part[22:])),
        (
            "boot-layer-in-debug-mode",
            "refused",
            signer(update=None, boot=signing.BOOT_LAYER._replace(**debug)),
        ),
        ("main-layer-in-debug-mode", "refused", signer(update=None, main=MAIN_LAYER._replace(**debug))),
        ("padded-length", "refused", LISTED.rewritten(1, pad_serial_number)),
        ("signature-with-an-unused-bit", "refused", LISTED.replacing(3, unused_bit)),
        ("unmeasured-layer", "refused", signer(update=None, boot=None)),
        (
            "altered-configuration",
            "refused",
            LISTED.rewritten(1, lambda part: part.replace(b'"1.2"', b'"1.3"')),
        ),
        (
            "spaced-configuration",
            "refused",
            signer(update=None, main=MAIN_LAYER._replace(config=b'{"version": "2"}')),
        ),
    ):
        Case(name, recorder.sign(PLAIN), verdict)
    Case("record-of-version-1", HONEST.sign(PLAIN), "ok", signing.as_version_1(provisioning(), (0, NOW - 1)))
    denying = signing.as_version_1(provisioning(denied_code=[CODE.measurement]))
    Case("denied-by-a-record-of-version-1", HONEST.sign(PLAIN), "refused", denying)


def expiring_endorsements():
    expired = sign_endorsement(AUTHORITY, (CODE.measurement,), datetime(2001, 1, 1, tzinfo=UTC))
    replace, undated = msgspec.structs.replace, msgspec.structs.replace(expired, expires="tomorrow")
    for name, verdict, update in (
        ("endorsement-that-has-expired", "ok", expired),
        ("endorsement-with-another-expiry", "refused", replace(expired, expires="2101-01-01T00:00:00Z")),
        ("endorsement-without-its-expiry", "refused", replace(expired, version=1, expires=None)),
        ("expiry-in-version-1", "refused", replace(expired, version=1)),
        ("version-2-without-an-expiry", "refused", replace(signing.ENDORSEMENT, version=2)),
        ("expiry-in-words", "refused", replace(undated, signature=AUTHORITY.key.sign(undated.statement()))),
        ("generations-in-a-leaf", "refused", sign_endorsement(AUTHORITY, (CODE.measurement,), None, (1,))),
    ):
        Case(name, signer(update=update.encode()).sign(PLAIN), verdict, provisioning())


def lists_of_revocations():
    leaf, _, _, recorder, root = (key_id(key.public_key()) for key in HONEST.keys)
    by_a_stranger = revocations([recorder], [CODE.measurement], authority=STRANGER)
    for name, verdict, listed, days in (
        ("others-revoked", "ok", revocations(["0" * 40], ["0" * 64]), None),
        ("revoked-leaf", "refused", revocations([leaf]), None),
        ("revoked-recorder", "refused", revocations(["0" * 40, recorder]), None),
        ("revoked-root", "refused", revocations([root]), None),
        ("revoked-code", "refused", revocations(code=["0" * 64, CODE.measurement]), None),
        ("revoked-by-another-authority", "ok", by_a_stranger, None),
        ("old-list-without-a-limit", "ok", revocations(issued=0), None),
        ("list-at-its-greatest-age", "ok", revocations(issued=NOW - 7 * DAY), 7),
        ("list-a-second-too-old", "refused", revocations(issued=NOW - 7 * DAY - 1), 7),
        ("list-a-day-ahead", "ok", revocations(issued=NOW + DAY), 7),
        ("list-over-a-day-ahead", "refused", revocations(issued=NOW + DAY + 1), 7),
        ("recent-list-of-another-authority", "refused", revocations(authority=STRANGER), 36_500),
    ):
        roots = STRANGER.certificate, AUTHORITY.certificate
        Case(name, HONEST.sign(PLAIN), verdict, provisioning(roots=roots, lists=[listed], max_days=days))


def unreadable_bodies():
    pair = {"inputs": [[TENSOR, "int8", [4]]], "outputs": [[TENSOR + 4, "int8", [4]]]}

    def table(cells=8, ranges=([0, 4],), inputs=([-6],), outputs=([-7],)):
        return body(**pair, size_table=[BASE + SIZE_TABLE, [cells, ranges, inputs, outputs]])

    Case(
        "wide-encodings",
        LISTED.sign(b"\xdf\0\0\0\x0f" + PLAIN[1:] + b"\xdb\0\0\0\7entries\xdc\0\1\xd3" + bytes(8)),
    )
    for name, unreadable in {
        "byte-after-the-body": PLAIN + b"\0",
        "key-twice": bytes([PLAIN[0] + 1]) + PLAIN[1:] + encode("driver") + encode("mali"),
        "unknown-key": body(comment=""),
        "missing-status-address": {key: value for key, value in body().items() if key != "status_address"},
        "unprintable-text": body(driver="\x1b[2J"),
        "unknown-dtype": body(inputs=[[TENSOR, "complex64", []]]),
        "entries-out-of-order": body(layers=layers([], []), entries=[2, 1]),
        "surplus-item": setup([4, 0, 0]),
        "unknown-operator": setup([6, [1, "div", 1, 1], 1]),
        "slot-beyond-32-bits": setup([2, 0, 1 << 31]),
        "write-in-a-poll": setup(poll([3, KEPT, 0], [8])),
        "poll-33-deep": setup(poll(nested(33))),
        "unsafe-and-unreadable": setup([2, 2], [12]),
        "too-many-cells": table(cells=8193),
        "empty-range": table(ranges=([2, 1],)),
        "input-cell-without-a-range": table(inputs=([-7],)),
        "output-cell-past-the-end": table(outputs=([-8],)),
        "fixed-shape-that-differs": table(inputs=([2, 2],)),
        "needs-more-memory": body(memory_needed=SIZE + 1),
    }.items():
        Case(name, unreadable if isinstance(unreadable, dict) else LISTED.sign(unreadable), "malformed")


def rules():
    at_the_limits = [
        *([2, 0x3FFC, -(1 << 31)], [4, 3600 * 10**6], [6, sum_of(63), 63], [11, END - 1, b"x"]),
        *(poll(nested(32)), poll(*[[2, 0]] * 4094, [8]), poll([2, 0, 1], [7, [2], [[0, 1]]], [8])),
        *tables(LEVEL_3 | READ_ONLY),
        *(entry(LEVEL_3, END - 0x1000 | READ_WRITE, 1), entry(LEVEL_3, END | 2, 2), [11, LEVEL_3 + 1, b""]),
        *(entry(LEVEL_2, BASE + (2 << 20) | BLOCK, 1), [3, TRANSCFG, 1], [3, TRANSTAB, 2], UPDATE),
    ]
    tensors = [[END - 4, "int32", [1] * 12], [END - 8, "int32", []], [ROOT, "int8", [0, (1 << 63) - 1, 5]]]
    Case("at-the-limits", setup(*at_the_limits, inputs=tensors, memory_needed=SIZE))
    Case("legacy-tables", setup(*tables(ROOT | 0x241, legacy=True)))
    stale = [*tables(), entry(LEVEL_3, 0), entry(LEVEL_2, PAGE | TABLE, 1)]
    for name, unsafe in {
        "another-device": body(device="e" * 40),
        "another-sku": body(sku="g52-mp2"),
        "another-stack": body(stack_measurement="0" * 64),
        "read-past-the-window": setup([2, 0x4000]),
        "unaligned-read": setup([2, 2]),
        "wait-over-an-hour": setup([5, 3600 * 10**6 + 1]),
        "unlisted-register": setup([3, 0x60, 0]),
        "unlisted-gpu-command": setup([3, 0x30, 4]),
        "computed-command": setup([3, AS_COMMAND, [1, "add", 0, 1]]),
        "command-that-wraps": setup([3, AS_COMMAND, 1 << 32 | 1]),
        "identity-mode": setup([3, TRANSCFG, 2], UPDATE),
        "mode-that-a-reset-undoes": setup([3, TRANSCFG, 1], [3, 0x30, 1], [3, TRANSTAB, 2], UPDATE),
        "root-outside": setup(*tables()[:-1], [3, TRANSTAB + 4, 1], UPDATE),
        "table-outside": setup(*tables(), entry(LEVEL_2, END | TABLE, 5)),
        "page-outside": setup(*tables(END | READ_ONLY)),
        "table-that-maps-itself": setup(*tables(LEVEL_3 | READ_WRITE)),
        "legacy-table-that-maps-its-root": setup(*tables(ROOT | 0x2C1, legacy=True)),
        "block-over-the-tables": setup(*tables(), entry(LEVEL_2, ROOT | BLOCK, 1)),
        "table-that-a-stale-tlb-can-write": setup(*stale),
        "half-an-entry": setup(*tables(), [11, LEVEL_3 + 4, b"\1"]),
        "table-after-the-set-up": setup(*tables(), layers=layers([entry(LEVEL_2, PAGE + 0x1000 | TABLE, 1)])),
        "reset-in-a-layer": body(layers=layers([], [[3, 0x30, 1]])),
        "root-in-a-layer": body(layers=layers([[3, TRANSTAB, 0]])),
        "write-past-the-end": body(teardown=["teardown", 0, [[11, END - 1, b"xx"]]]),
        "empty-slot": setup([6, [0, 9], 0]),
        "slot-of-one-arm": setup(poll([9, 0, [[2, 0, 9]], [[7, [1], [[0, 9]]]]], [8])),
        "slot-of-a-poll": setup(poll([2, 0, 9], [8]), [6, [0, 9], 0]),
        "expression-of-129-nodes": setup([6, sum_of(64), 0]),
        "poll-without-an-exit": setup(poll([2, 0])),
        "poll-of-4097-steps": setup(poll(*[[2, 0]] * 4095, [8])),
        "lopsided-assignment": setup(poll([7, [1], []], [8])),
        "tensor-outside": body(weights=[[END - 3, "int32", []]]),
        "tensor-whose-size-wraps": body(outputs=[[TENSOR, "int8", [1 << 32, 1 << 32]]]),
        "tensor-of-13-axes": body(inputs=[[TENSOR, "int8", [1] * 13]]),
        "tensor-over-the-status": body(inputs=[[TENSOR, "int16", [2]]], status_address=TENSOR + 3),
        "tensor-over-a-table": setup(*tables(), inputs=[[LEVEL_3 + 0xFFF, "int8", [2]]]),
        "unaligned-size-table": body(size_table=[TENSOR + 4, [6, [], [], []]]),
    }.items():
        Case(name, unsafe, "refused")
    midgard = provisioning("t860-mp4", accepted=(CODE.measurement,))
    Case("transcfg-on-a-midgard", setup([3, TRANSCFG, 1], sku="t860-mp4"), "refused", midgard)


def actions():
    operands = ((1 << 63) + 0x1234_5680, 8), (-3, 65), (5, 5), (0, 64)
    values = [[1, operator, *pair] for operator in OPERATORS for pair in operands]
    writes = [[3, KEPT, half] for value in values for half in (value, [1, "shr", value, 32])]
    Case("operators", setup(*writes, [6, (1 << 64) - 1, -1])).set_up()

    a, b, count = [0, 1], [0, 5_000_000], [0, -7]
    swap = [7, [1, 5_000_000, -7], [b, a, [1, "sub", count, 1]]]
    swapping = [
        10,
        [7, [1, 5_000_000, -7], [10, 20, 3]],
        [[2, 0x38], [9, count, [[4, 7], swap], [[8], [4, 9]]]],
    ]
    Case("poll-that-swaps", setup(swapping, [6, a, 20], [6, b, 10], [5, 100, 2], [3, KEPT, [0, 2]])).set_up()

    def counting(times):  # Each round costs 4 steps.
        return [10, [7, [0], [times]], [[9, [0, 0], [[7, [0], [[1, "sub", [0, 0], 1]]]], [[8]]]]]

    spent = setup(counting((1 << 17) - 1), counting(63), layers=layers([counting(64)]))
    Case("poll-budget", spent).set_up().run(0, 1, "diverged")
    Case("read-that-differs", setup([4, 1], [2, 0, None, 1], [4, 2])).set_up("diverged")
    Case("interrupt-that-differs", setup([5, 9, None, 2])).set_up("diverged")
    failing = body(layers=layers([], [[6, 1, 1], [6, 1, 2]]), teardown=["teardown", 0, [[4, 1]]])
    Case("guard-that-fails", failing).set_up().run(0, 2, "diverged")("unload")

    commands = [(0x30, 1), (0x30, 8), (0x190, 1), (0x194, 1), (0x1E0, 1), (AS_COMMAND, 4), (0x1860, 1)]
    commands += [(0x1920, 2), (0x1004, 1), (0x2004, 1), (0x18E0, 1), (0x24, 1), (0x30, 7)]
    settling = setup(*([3, *command] for command in commands), [5, 50], [5, 60], [5, 70], settled=True)
    Case("settling", settling).set_up()
    starts = [[3, 0x1860 + 0x80 * slot, 1] for slot in range(3)]
    Case("settling-three-slots", setup(*starts * 40, settled=True)).set_up()
    Case(
        "settling-gives-up", setup([3, 0x180, 1], [3, 0x1860, 1], settled=True), gpu=ToyGpu(15, SIZE)
    ).set_up()


def runs():
    tensors = {
        "inputs": [[TENSOR, "int16", [2]], [TENSOR + 8, "int8", [2]]],
        "outputs": [[TENSOR + 16, "int8", [4]]],
    }
    parts = layers([[2, 0x38, 1]], store(TENSORS + 16, 0x04030201), [[3, KEPT, [0, 1]]], store(STATUS, 1))
    entries = body(
        **tensors, layers=parts, entries=[2, 3], status_address=BASE + STATUS, teardown=["end", 0, [[4, 1]]]
    )
    case = Case("entries", entries).set_up().run(2, 3)
    case("put", part="inputs", tensors=[1, 0], offset=1, data=b"abcd")
    case.run(3, 4, "bad index", [[0, 0]])("get", gives=b"bcd\0", part="inputs", tensors=[0], offset=0, size=4)
    case.run(0, 1).run(1, 2, feedback=[[0, 0]]).run(2, 3)
    case("get", gives=b"\1\2\3\4\0a", part="inputs", tensors=[0, 1], offset=0, size=6)
    case("output_shapes", gives=[1, 4], room=2)("unload")
    Case("empty-run-after-a-failed-one", entries).set_up().run(3, 4, "bad index").run(4, 4, "misuse")
    Case("run-from-the-middle", entries).set_up().run(1, 2, "misuse")
    Case("feedback-of-another-size", entries).set_up().run(0, 2, "misuse", [[0, 1]])
    Case("copy-past-the-end", entries).set_up()(
        "put", "misuse", part="inputs", tensors=[1], offset=1, data=b"ab"
    )
    Case("outputs-before-the-end", entries).set_up().run(0, 1)("output_shapes", "misuse", room=2)
    Case("another-skeleton", entries)("load", "malformed", skeleton_hash="6" * 64)

    def sizes(*values, first=8):
        return [
            each for cell, value in enumerate(values, first) for each in store(SIZE_TABLE + 8 * cell, value)
        ]

    layout = [10, [[0, 4], [1, 3]], [[-6, -7], [-6]], [[-8, -9]]]
    tensors = {
        "inputs": [[TENSOR, "int8", [9]], [TENSOR + 16, "int8", [4]]],
        "outputs": [[TENSOR + 32, "int8", [12]]],
    }
    ends = [
        sizes(2, 3) + store(TENSORS + 32, 0x060504030201),
        sizes(2, 4),
        sizes(7, 5, 1, 4, first=0) + store(STATUS, 1),
    ]
    ends += [sizes(0, 1 << 56), sizes(0, (1 << 56) + 1), sizes(13, 1), sizes(-1, 0)]
    table = [BASE + SIZE_TABLE, layout]
    ranged = body(
        **tensors,
        layers=layers(*ends),
        entries=list(range(1, 7)),
        size_table=table,
        status_address=BASE + STATUS,
    )
    case = Case("sizes", ranged).set_up().run(0, 1, "bad shape")
    for words in ([0, 2, 5, 1], [0, 2, 4, 3], [0, 1, 2], [1, 1, 2, 0, 2, 2, 0]):
        case("set_shapes", "bad shape", words=words)
    case("set_shapes", words=[0, 2, 2, 1, 1, 1, 3]).run(0, 1, "bad shape")("set_shapes", words=[1, 1, 2])
    case.run(0, 1, feedback=[[0, 0]])("output_shapes", gives=[2, 2, 3], room=9)
    case("seed", seed=(1 << 64) - 1, run=41).run(1, 2, "bad shape", [[0, 0]])
    case.run(2, 3, "check failed", [[0, 0]], gives=[7, 5, 1, 4])("seed", seed=None, run=3).run(3, 4)
    case("get", gives=b"\1\2\3\4\5\6", part="inputs", tensors=[0], offset=0, size=6)
    for name, layer in (
        ("output-too-spread", 4),
        ("output-over-capacity", 5),
        ("output-of-negative-size", 6),
    ):
        Case(name, ranged).set_up()("set_shapes", words=[0, 2, 1, 1, 1, 1, 1]).run(
            layer, layer + 1, "diverged"
        )
    inputs = [[TENSOR, "int8", [2]], [TENSOR + 8, "int8", [1, 2]], [TENSOR + 16, "uint8", [2]]]
    table = [BASE + SIZE_TABLE, [6, [], [[2], [1, 2], [2]], [[2]]]]
    fixed = body(inputs=inputs, outputs=[[TENSOR + 32, "int8", [2]]], size_table=table)
    case = Case("feedback-with-a-table-of-fixed-shapes", fixed).set_up().run(0, 0, feedback=[[0, 0]])
    case.run(0, 0, "bad shape", [[0, 1]]).run(0, 0, "misuse", [[0, 2]])


def updates_in_place():
    cache, other = [TENSOR, "int16", [2, 2]], [TENSOR + 8, "int16", [2, 2]]
    stages = {"layers": layers(store(TENSORS + 4, 0x04030201), []), "entries": [1]}
    case = Case("in-place", body(inputs=[other, cache], outputs=[cache, cache], **stages)).set_up()
    case("put", part="inputs", tensors=[1], offset=0, data=b"abcdefgh").run(0, 1, feedback=[[0, 1]])
    case("get", gives=b"abcd\1\2\3\4", part="inputs", tensors=[1], offset=0, size=8).run(
        1, 2, feedback=[[1, 0]]
    )
    case("get", gives=b"abcd\1\2\3\4", part="inputs", tensors=[0], offset=0, size=8)

    def ranged(output):  # The table gives both the same shape, but it is the bindings that must be equal.
        layout = [8, [[0, 4]], [[-6]], [[-6]]]
        return body(inputs=[cache], outputs=[output], size_table=[BASE + SIZE_TABLE, layout])

    Case("in-place-with-sizes", ranged(cache))
    for name, unsafe in {
        "in-place-but-shifted": body(inputs=[cache], outputs=[[TENSOR + 2, "int16", [2, 2]]]),
        "in-place-but-reshaped": body(inputs=[cache], outputs=[[TENSOR, "int16", [4]]]),
        "in-place-but-reshaped-with-sizes": ranged([TENSOR, "int16", [4]]),
        "in-place-with-another-axis": body(inputs=[cache], outputs=[[TENSOR, "int16", [2, 2, 1]]]),
        "in-place-of-another-type": body(inputs=[cache], outputs=[[TENSOR, "uint16", [2, 2]]]),
        "in-place-over-a-weight": body(weights=[cache], inputs=[cache], outputs=[cache]),
        "in-place-over-the-status": body(inputs=[cache], outputs=[cache], status_address=TENSOR + 4),
        "two-equal-inputs": body(inputs=[cache, cache], outputs=[cache]),
        "two-equal-outputs": body(inputs=[other], outputs=[cache, cache]),
        "output-that-is-a-weight": body(weights=[cache], outputs=[cache]),
        "input-that-is-a-weight": body(weights=[cache], inputs=[cache]),
    }.items():
        Case(name, unsafe, "refused")


def sealed_weights():
    model, seal_id = body(weights=[[TENSOR + 8, "int8", [3]], [TENSOR, "int8", [4]]]), bytes(range(16))
    sealing = Case("sealing", None)("begin_sealing", gives=seal_id, skeleton_hash=SKELETON_HASH)
    sealing("seal", data=b"12345")("seal", data=b"67")("seal", data=b"8")("seal", "misuse", data=b"")
    first, second, third = (call["outcome"]["result"] for call in cases["sealing"]["calls"][1:4])
    purpose = f"weights {SKELETON_HASH} {seal_id.hex()} 5"
    assert device_bound.decrypt(sealing_keys(), purpose, second) == b"67"

    def loading(name, recording=model, seal_id=seal_id, record=LISTING, status="ok"):
        case = Case(name, recording, record=record)
        return case("load", status, skeleton_hash=recording["skeleton_hash"], seal_id=seal_id)

    loading("sealed-weights")("unseal", data=first)("unseal", data=second)("set_up")
    loading("chunks-out-of-order")("unseal", "refused", data=second)
    loading("chunk-of-another-seal", seal_id=bytes(16))("unseal", "refused", data=first)
    loading("chunk-of-another-skeleton", model | {"skeleton_hash": "6" * 64})("unseal", "refused", data=first)
    loading("chunk-too-many")("unseal", data=first)("unseal", data=second)("unseal", "refused", data=third)
    loading("chunk-too-few")("unseal", data=first)("set_up", "refused")
    loading("chunk-without-magic")("unseal", "malformed", data=first[1:])
    loading("chunk-of-a-later-version")("unseal", "malformed", data=first[:8] + b"\3" + first[9:])
    loading("plain-among-sealed")("put", "refused", part="weights", tensors=[], offset=0, data=b"1")

    # A cipher that works in place may go wrong only at a whole block, or at an odd number of them.
    sizes = (1, 16, 17, 48)
    sealing = Case("sealing-whole-blocks", None)("begin_sealing", skeleton_hash=SKELETON_HASH)
    opening = loading("opening-whole-blocks", body(weights=[[TENSOR, "int8", [sum(sizes)]]]))
    for size in sizes:
        sealing("seal", data=bytes(range(1, size + 1)))
        opening("unseal", data=cases["sealing-whole-blocks"]["calls"][-1]["outcome"]["result"])
    opening("set_up")

    second_generation, third_generation, last_generation, revoked = (
        provisioning(accepted=(CODE.measurement,), keys=keys)
        for keys in (sealing_keys(2), sealing_keys(3), sealing_keys(4095), NO_KEYS)
    )
    sealing = Case("sealing-in-generation-3", None, record=third_generation)
    sealing("begin_sealing", skeleton_hash=SKELETON_HASH)("seal", data=b"12345")
    newer = cases["sealing-in-generation-3"]["calls"][1]["outcome"]["result"]
    assert newer[8:12] == struct.pack("<HH", 2, 3)
    for name, verdict, record, chunk in (
        ("own-generation", "ok", third_generation, newer),
        ("earlier-generation", "ok", last_generation, newer),
        ("generation-0-under-a-later-one", "ok", third_generation, first),
        ("generation-0-under-version-1", "ok", signing.as_version_1(LISTING), first),
        ("later-generation", "refused", second_generation, newer),
        ("later-generation-than-0", "refused", LISTING, newer),
        ("generation-that-was-lowered", "refused", second_generation, newer[:10] + b"\2" + newer[11:]),
    ):
        loading(name, record=record)("unseal", verdict, data=chunk)
    Case("revoked-device-with-plain-weights", model, record=revoked).set_up().run(0, 0)
    loading("revoked-device-with-sealed-weights", record=revoked, status="refused")
    Case("revoked-device-sealing", None, record=revoked)(
        "begin_sealing", "refused", skeleton_hash=SKELETON_HASH
    )


def real_recordings():
    def replay(name, file, record, timing):
        gpu = Simulator(SimulatedGpu(SKUS["g71-mp8"], 64 << 20, seed=1, timing=timing))
        case = Case(name, file, record=record, gpu=gpu)
        recording = case.recording
        case("load", skeleton_hash=recording.skeleton_hash)
        for part, indices in (("weights", []), ("inputs", [0])):
            count = sum(binding.size for binding in getattr(recording, part)) // 4
            case("put", part=part, tensors=indices, offset=0, data=struct.pack(f"<{count}f", *range(count)))
            case("set_up") if part == "weights" else case.run(0, len(recording.layers))
        case("get", part="outputs", tensors=[0], offset=0, size=recording.outputs[0].size)("unload")

    kept = Path(__file__).parents[1] / "tests" / "grt_trust" / "release_0_1"
    with tempfile.TemporaryDirectory() as folder:
        device = DeviceIdentity.load(shutil.copytree(kept / "home", Path(folder) / "home"))
    record = encode_record(device.id, device.sku, NOW, sealing_keys(), device.policy)
    replay("release-0-1", (kept / "recording").read_bytes(), record, "steady")
    names = {"device": signing.DEVICE, "stack_measurement": CODE.measurement}
    replay(
        "settled-recording", msgspec.msgpack.decode(hostile.honest_recording()) | names, LISTING, "erratic"
    )


def main():
    opening = (files, chains, expiring_endorsements, lists_of_revocations, unreadable_bodies, rules)
    for family in (*opening, actions, runs, updates_in_place, sealed_weights, real_recordings):
        family()
    vectors.save(cases, *map(Path, sys.argv[1:]))


if __name__ == "__main__":
    main()
