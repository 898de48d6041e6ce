"""Drafting a manifest, which anyone may do, and putting one into words."""

import hashlib
import re
import secrets
from collections.abc import Mapping, Sequence

from client_tee.fitting import check_fit
from grt.errors import InputError, as_user_errors
from grt.home import Home
from grt.recording import Recording
from grt.sealed.model_file import SealedModel
from grt.tensors import shape_text
from replayer.verify import open_recording
from trust import documents
from trust.manifest import Manifest, PartyKey, read_manifest
from trust.policy import load_policy

DEFAULT_REQUESTS = 100
DEFAULT_STEPS = 100_000


def new_manifest(
    model: SealedModel,
    recording: Recording,
    parties: Sequence[bytes],
    *,
    owners: Mapping[str, str] | None = None,
    receivers: Mapping[str, Sequence[str]] | None = None,
    max_requests: int = DEFAULT_REQUESTS,
    max_steps: int = DEFAULT_STEPS,
    allow_unconfined: bool = False,
    home: Home | None = None,
) -> bytes:
    """`parties` are their public files; the model's owner need not be among them.

    If there is one other party, it owns each input and receives each output that is not listed.
    """
    home, card = home or Home.locate(), model.card
    home.ensure()
    with home.reporting():
        opened = open_recording(recording.data, load_policy(home.folder))
        keys = {card.owner.name: card.owner.key}
        for party in (documents.decode(each, PartyKey) for each in parties):
            if keys.setdefault(party.name, party.key) != party.key:
                raise InputError(f"two parties are called {party.name}; one must choose another name")
    others = [name for name in keys if name != card.owner.name]

    def only_other(option: str, tensor: str) -> str:
        if len(others) != 1:
            raise InputError(
                f"with {len(others)} parties beside the model's owner, give {option} {tensor}=PARTY"
            )
        return others[0]

    owners, receivers = (
        dict(owners or {}),
        {name: tuple(dict.fromkeys(to)) for name, to in (receivers or {}).items()},
    )
    owners |= {name: only_other("--owner", name) for name in card.stages[0].inputs if name not in owners}
    outputs = [name for stage in card.stages for name in stage.outputs if name not in receivers]
    if strangers := {*owners.values(), *(party for to in receivers.values() for party in to)} - keys.keys():
        raise InputError(
            f"{min(strangers)!a} is no party; name one of {', '.join(keys)}, or add it with --party"
        )
    draft = Manifest(
        documents.VERSION,
        id=secrets.token_hex(32),
        device=opened.device,
        recording=hashlib.sha256(recording.data).hexdigest(),
        parties=keys,
        owners=owners,
        receivers={name: tuple(to) for name, to in receivers.items()}
        | {name: (only_other("--receiver", name),) for name in outputs},
        max_requests=max_requests,
        max_steps=max_steps,
        allow_unconfined=allow_unconfined,
        model=card,
    ).encode()
    with as_user_errors():
        check_fit(read_manifest(draft), recording.data, opened)
    return draft


def parsed(manifest: bytes) -> Manifest:
    with as_user_errors():
        return read_manifest(manifest)


def describe(manifest: bytes) -> str:
    job = parsed(manifest)
    card = job.model
    inputs, outputs = (
        {port.name: f"{_word(port.name)} ({_word(port.dtype)} {shape_text(port.shape)})" for port in ports}
        for ports in (card.inputs, card.outputs)
    )
    lines = [
        f"manifest {job.digest()}",
        f"device {job.device} runs recording {job.recording[:16]} of skeleton {card.skeleton_hash[:16]}",
        *(f"party {name} has the key {key}" for name, key in sorted(job.parties.items())),
        f"{card.owner.name} gives the weights of model {card.digest()[:16]}",
        *(f"{party} gives {inputs[name]}" for name, party in sorted(job.owners.items())),
        *(
            f"{outputs[name]} goes to {', '.join(to) or 'nobody'}"
            for name, to in sorted(job.receivers.items())
        ),
        f"in all, results go to {', '.join(job.all_receivers()) or 'nobody'}",
        *(
            ["THE MODEL'S OWNER GETS RESULTS, which can hold the others' inputs"]
            * (card.owner.name in job.all_receivers() and set(job.owners.values()) != {card.owner.name})
        ),
        f"one approval serves {job.max_requests:,} requests of up to {job.max_steps:,} steps",
        *(
            ["the model chooses how many steps it takes, and the host sees that"]
            * any(s.until for s in card.stages)
        ),
        *(["THE TEE MAY BE UNCONFINED"] * job.allow_unconfined),
    ]
    return "\n".join(lines)


def _word(text: str) -> str:
    """The model's owner chooses these, and could make one read as the rest of a sentence."""
    return text if re.fullmatch(r"[\w./:-]+", text, re.ASCII) else ascii(text).replace(" ", r"\x20")
