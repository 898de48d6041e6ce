"""Implements `grt seal adapter`, which encrypts a LoRA adapter for a host to serve on a sealed model."""

from pathlib import Path
from typing import Annotated

import msgspec
from typer import Argument, Option

from grt.cli import language_options as language
from grt.cli import options
from grt.cli.output import ProgressDisplay, check_output, report
from grt.errors import as_user_errors


def adapter(
    source: Annotated[str, Argument(metavar="ADAPTER", help="A folder of PEFT's files, or hf:NAME.")],
    model: Annotated[
        Path, Option(metavar="FILE", help="Its base, as `grt seal model --adapter-rank` left it.")
    ],
    output: options.Output,
    card: Annotated[
        Path | None, Option(metavar="FILE", help="The base's card, from its owner, if the base is hidden.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Encrypt this party's LoRA adapter, for `grt host` to serve on a sealed model."""
    from grt.files import read_file
    from grt.hosted.party import HostingParty
    from grt.sealed.model_file import HostedFile
    from grt_models.language import AdapterLayout, adapter_vector
    from grt_trust.jobs import documents
    from grt_trust.jobs.hosting import require_adaptable
    from grt_trust.jobs.manifest import ModelCard

    check_output(output, model, language.local_path(source), *([card] if card else []))
    party, base = HostingParty(), HostedFile(model)
    with as_user_errors(f"{card}: "):
        given = documents.decode(read_file(card, documents.MAX_SIZE, "card"), ModelCard) if card else None
    slots = require_adaptable(party.base_of(base, given))
    with ProgressDisplay() as progress, language.reporting_faults():
        progress.stage("sealing the adapter")
        layout = AdapterLayout.from_json(msgspec.json.encode(slots))
        vector = adapter_vector(language.adapter(source), layout)
        digest = party.seal_adapter(base, vector, output, given).digest()
    report(
        as_json,
        {"owner": party.name, "adapter": digest, "model": base.digest},
        f"sealed {party.name}'s adapter {digest[:16]} in {output}, for {base.owner.name}'s model "
        f"{base.digest[:16]}",
    )
