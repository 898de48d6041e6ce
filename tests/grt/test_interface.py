"""What scripts and programs may rely on. Add to these tables freely, but remove and rename nothing.

The keys of `--json` are in support/json_keys.py.
"""

import contextlib
import dataclasses
import gc
import importlib
import inspect
import pkgutil
import shutil
import signal
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import typer.main

import grt
import grt.cli
from gpushim.modes import MODES
from gpuspec.skus import SKUS
from grt.cli.app import app
from grt.home.folder import Home
from grt.recordings.remote.link import PRESETS
from grt.tee import attestation_report
from support.json_keys import check_keys

# `=` takes a value, `...` may be repeated, and `!` is required. An argument's name is only for the reader.
COMMANDS = {
    "grt": "--version --install-completion --show-completion",
    "grt demo": "--json",
    "grt init": "--sku= --production --authority= --recorder --request= --endorsed-only --json",
    "grt serve": """--config= --host= --port= --workers= --warm-workers= --queue= --queue-seconds=
        --per-device= --per-device-minute= --handshakes= --handshake-seconds= --idle-seconds=
        --worker-seconds= --recording-seconds= --cpu-seconds= --memory-mib= --message-kib= --skeleton-kib=
        --nodes= --gpu-memory-mib= --drain-seconds= --kernel-source= --driver-plugin=... --history=...""",
    "grt record": """MODEL! --output|-o=! --server= --proxy= --mode= --link= --shape=... --dim=... --pin=...
        --chain= --cold --inject-mispredictions= --driver= --trace= --bound=... --json --cluster=""",
    "grt replay": """FILE! --model=! --output|-o= --input=... --state=... --repeat= --engine= --layers=
        --seed= --json""",
    "grt run": """MODEL! --output|-o=! --input=... --server= --proxy= --mode= --link= --shape=... --dim=...
        --pin=... --chain= --cold --inject-mispredictions= --driver= --offline --verify --tolerance= --repeat=
        --state=... --engine= --layers= --bound=... --seed= --json""",
    "grt native": """MODEL! --output|-o=! --input=... --shape=... --dim=... --pin=... --chain= --repeat=
        --engine= --bound=... --seed= --json""",
    "grt check": "MODEL! --shape=... --dim=... --pin=... --bound=... --verbose|-v --json",
    "grt zoo": "NAME! --output|-o=! --context=",
    "grt inspect": "FILE! --actions --jobs --page-tables --functions --trace= --json",
    "grt diff": "FIRST! SECOND! --json",
    "grt check-trace": "FILE! --sku= --json",
    "grt attest": "--nonce= --verify= --format= --output|-o= --engine= --json",
    "grt measure": """WHEELS... --python= --instruction-set=... --engine-library=... --compare= --quiet|-q
        --json""",
    "grt instrument": "WORDS...! -I=... -D=... --names= --output|-o= --dry-run --json",
    "grt bench": "SUITE --full --engine= --clients= --output|-o= --json",
    "grt party new": "NAME!",
    "grt party add": "FILES...! --replace",
    "grt party list": "--json",
    "grt party remove": "NAME!",
    "grt platform provision": "--output|-o=! --engine= --json",
    "grt seal weights": "MODEL! --output|-o=! --shape=... --dim=... --pin=... --bound=... --json",
    "grt seal model": """SOURCE! --output|-o=! --shape=... --dim=... --pin=... --state=... --context= --train
        --loss= --optimiser|--optimizer= --batch= --freeze=... --also-train=... --bound=... --json
        --hide-architecture --conversations= --tokenizer= --pooling= --architecture= --lora= --lora-alpha=
        --lora-module=... --length= --adapter= --adapter-rank= --adapter-module=... --card=""",
    "grt seal data": """FILES...! --model=! --output|-o=! --label= --features= --text= --classes=
        --tokenizer= --decimal= --hold-out= --json""",
    "grt seal inputs": "MANIFEST! --output|-o=! --input=... --record=... --stacked --number= --json",
    "grt seal prompt": "MANIFEST! TEXT! --output|-o=! --tokenizer=! --max-new-tokens= --raw --number= --json",
    "grt job new": """--model=! --recording=! --output|-o=! --party=... --owner=... --receiver=...
        --pad --max-requests= --max-steps= --allow-unconfined --data=... --epochs= --learning-rate=
        --schedule= --warmup-steps= --momentum= --weight-decay= --beta2= --epsilon= --seed=
        --checkpoint-steps= --show-loss --shares|--accumulate= --clip-norm=""",
    "grt job show": "MANIFEST! --architecture=",
    "grt job challenge": "MANIFEST! --output|-o=!",
    "grt job attest": """MANIFEST! --recording=...! --output|-o=! --challenge=... --checkpoint= --engine=
        --cluster=""",
    "grt job approve": """MANIFEST! --attestation=! --recording=...! --output|-o=! --checkpoint= --yes
        --architecture=""",
    "grt job run": """MANIFEST! --model=! --output|-o=...! --request=... --approval=... --keep --data=...
        --checkpoint= --json --cluster=""",
    "grt job resume": """MANIFEST! --model=! --output|-o=...! --checkpoint=! --data=... --approval=... --json
        --cluster=""",
    "grt job end": "MANIFEST! --cluster=",
    "grt job open": "MANIFEST! RESULTS! --output|-o= --stacked --tokenizer= --number= --receipt=",
    "grt job verify": "MANIFEST! RECEIPT! RESULT! --tokenizer= --inputs=... --json",
    "grt job disclose": "MANIFEST! REQUEST! --output|-o=!",
    "grt host": """FILE! --config= --host= --port= --server= --proxy= --engine= --queue= --queue-seconds=
        --per-user= --connections= --per-user-connections= --handshakes= --handshake-seconds=
        --handshakes-per-second= --idle-seconds= --round-kib= --backlog-mib= --tee-seconds=
        --drain-seconds=""",
    "grt release": """URL! --model=! --admit=... --admit-anyone --requests= --tokens= --budget=... --expires=
        --recorder=... --allow-unconfined --watch= --status --withdraw --json""",
    "grt proxy": """URL! --host= --port= --owner= --digest= --alone --allow-unconfined --pad= --api-key-file=
        --api-key= --allow-origin=...""",
    "grt chat": "MODEL! --port= --host= --system= --max-new-tokens= --context= --quantise= --engine=",
    "grt cache list": "--json",
    "grt cache add": """MODEL! --server= --proxy= --mode= --link= --shape=... --dim=... --pin=... --chain=
        --cold --inject-mispredictions= --driver= --bound=... --json""",
    "grt cache prune": "--older-than= --model= --json",
    "grt trust export": "",
    "grt trust add": "FILE! --only= --authority=",
    "grt trust certify": "REQUEST! --output|-o=! --recorder --days= --json",
    "grt trust revocations": "--output|-o=! --json",
    "grt trust list": "--json",
    "grt trust revoke": "WHAT! --key --all-builds",
    "grt trust endorse": """MEASUREMENTS... --output|-o= --kernel-source= --driver-plugin=... --days=
        --generation=""",
    "grt history export": "--output|-o=! --driver= --json",
}

# `?` has a default, and those after `*` are given by name.
CALLABLES = {
    "grt.Recording": "data report? timeline?",
    "grt.Recording.load": "path",
    "grt.Recording.save": "path",
    "grt.Session": """model sess_options? providers? provider_options? * server? recording? pin? offline?
        mode? link? chain? engine? proxy? state? cold? inject_mispredictions? driver?""",
    "grt.Session.get_inputs": "",
    "grt.Session.get_outputs": "",
    "grt.Session.get_modelmeta": "",
    "grt.Session.get_providers": "",
    "grt.Session.prepare": "shapes? * dims?",
    "grt.Session.run": "output_names input_feed run_options?",
    "grt.Session.reset_state": "values?",
    "grt.Session.run_layers": "input_feed? stop?",
    "grt.Session.close": "",
    "grt.replace_onnxruntime": "",
    "grt.record": """model shapes? * dims? pin? server? mode? link? chain? proxy? cold? inject_mispredictions?
        driver? trace?""",
    "grt.seal_weights": "model path shapes? * dims? pin? bounds?",
    "grt.backend.prepare": "model device?",
    "grt.backend.run_model": "model inputs device?",
    "grt.backend.run_node": "node inputs device? outputs_info?",
    "grt.backend.supports_device": "device",
    "grt.backend.is_compatible": "model device?",
    "grt.backend.Prepared.run": "inputs",
    "grt.cluster.Cluster": "address * home? warn?",
    "grt.cluster.Cluster.record": "model * server? proxy? options?",
    "grt.cluster.Cluster.attest": "manifest recordings challenges * engine? checkpoint?",
    "grt.sealed.check_step": "manifest architecture",
    "grt.sealed.describe_tees": "manifest tees",
    "grt.sealed.Party.examine_all": "manifest attestation recording checkpoint?",
    "grt.sealed.Job.attest": "manifest recording challenges * engine? home? detached? checkpoint?",
    "grt.sealed.Job.close": "",
    "grt.sealed.Job.add": "approval",
    "grt.sealed.Job.run": "model requests",
    "grt.sealed.Job.train": "model data results checkpoint resume?",
    "grt.sealed.Party": "home?",
    "grt.sealed.Party.create": "name home?",
    "grt.sealed.Party.known": "",
    "grt.sealed.Party.add": "public replace?",
    "grt.sealed.Party.seal_model": "model path shapes? * dims? pin? state? hide_architecture? tokeniser?",
    "grt.sealed.Party.seal_step": "step path architecture?",
    "grt.sealed.Party.seal_data": "model sources path",
    "grt.sealed.Party.seal_inputs": "manifest records path number?",
    "grt.sealed.Party.challenge": "manifest",
    "grt.sealed.Party.examine": "manifest attestation recording checkpoint?",
    "grt.sealed.Party.approve": "manifest attestation recording checkpoint? * architecture?",
    "grt.sealed.Party.open": "manifest results number?",
    "grt.sealed.Party.open_model": "manifest result",
    "grt.sealed.Party.disclose": "manifest request path",
    "grt.sealed.verify_receipt": "manifest receipt result * inputs? tokeniser? home?",
    "grt.sealed.SealedData": "path",
    "grt.sealed.SealedData.frames": "",
    "grt.sealed.SealedModel": "path",
    "grt.sealed.SealedModel.weights": "",
    "grt.sealed.describe": "manifest",
    "grt.sealed.new_manifest": """model recording parties * owners? receivers? max_requests? max_steps?
        allow_unconfined? home?""",
    "grt.sealed.new_training_manifest": """model recording data plan receivers * parties? checkpoint_steps?
        show_loss? allow_unconfined? home?""",
    "grt.sealed.prompt_records": "manifest tokens max_new_tokens",
    "grt.training.Plan": """epochs learning_rate schedule? warmup_steps? drops? momentum? weight_decay? beta2?
        epsilon? seed?""",
    "grt.training.Plan.check": "",
    "grt.training.Plan.settings": "step epoch_steps",
    "grt.training.Trainer": "step data plan * recording? server? engine? home?",
    "grt.training.Trainer.close": "",
    "grt.training.Trainer.run": "",
    "grt.training.Trainer.weights": "",
    "grt.training.Trainer.model": "",
    "grt.training.TrainingStep": "model * loss? optimiser? batch? freeze? also_train? shapes? dims?",
    "grt.training.TrainingStep.model": "weights",
}

# What those calls return, with the fields of each in order.
TUPLES = {
    "grt.inference.session.NodeArg": "name type shape",
    "grt.inference.session.Layer": "number label seconds",
    "grt.inference.session.LayerRun": "layers outputs",
    "grt.inference.session.Timings": "load_seconds run_seconds kernel_seconds engine",
    "grt.sealed.results.Trained": "model losses finite",
    "grt.sealed.training_host.Progress": "step steps loss",
}

EXIT_CODES = {"InputError": 2, "TrustError": 3, "LinkError": 4, "GpuError": 5}


@pytest.fixture(scope="module")
def root():
    return typer.main.get_command(app)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_takes_what_it_took_and_requires_no_more(root, name):
    command = root
    for word in name.split()[1:]:
        command = command.commands[word]
    options = {flag: param for param in command.params for flag in param.opts if flag.startswith("-")}
    arguments = (param for param in command.params if not param.opts[0].startswith("-"))
    required = set()
    for pinned in COMMANDS[name].split():
        for flag in pinned.rstrip("=.!").split("|"):
            parameter = options.get(flag) if flag.startswith("-") else next(arguments, None)
            assert parameter, f"{flag} is gone"
            assert flag not in options or parameter.is_flag == ("=" not in pinned), pinned
            assert "..." not in pinned or parameter.multiple or parameter.nargs == -1, pinned
            if pinned.endswith("!"):
                required.add(parameter.name)
    assert {param.name for param in command.params if param.required} <= required


def test_the_names_that_options_take_stay():
    assert MODES.keys() >= {"naive", "m", "md", "mds", "pipelined"}
    assert SKUS.keys() >= {"g71-mp8", "g52-mp2", "t860-mp4"}
    assert PRESETS.keys() >= {"wifi", "cellular"}


@pytest.fixture
def exit_code(monkeypatch):
    """Runs the real entry point, without letting it change this process, and returns its exit code."""
    for module, name in ((signal, "signal"), (gc, "set_threshold"), (gc, "freeze")):
        monkeypatch.setattr(module, name, lambda *_: None)

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["grt", *words])
        with pytest.raises(SystemExit) as ended:
            grt.cli.main()
        return ended.value.code or 0

    return run


def test_each_ending_keeps_its_exit_code(exit_code, monkeypatch):
    """Code 1 is a finding, which the tests of `diff` and `check-trace` expect."""
    assert [exit_code(word) for word in ("--version", "--help", "-h", "no-such-command")] == [0, 0, 0, 2]
    assert all(issubclass(getattr(grt, name), grt.Error) for name in EXIT_CODES)
    endings = {getattr(grt, name): code for name, code in EXIT_CODES.items()} | {KeyboardInterrupt: 130}
    for ending, code in endings.items():
        monkeypatch.setattr(Home, "locate", Mock(side_effect=ending))
        assert exit_code("trust", "list") == code


@pytest.mark.parametrize("suite", ["service", "sealed", "training", "devices"])
def test_a_benchmarks_results_keep_their_keys(suite):
    results = getattr(importlib.import_module(f"grt.bench.{suite}"), f"{suite.title()}Results")
    fields = dataclasses.fields(results)
    check_keys(["bench", suite], {field.name: None for field in fields})


def test_missing_confinement_keeps_its_key(tmp_path, monkeypatch):
    kept = Path(__file__).with_name("release_0_1")
    home = Home(shutil.copytree(kept / "home", tmp_path / "home"))
    monkeypatch.setattr(attestation_report, "shortfall", lambda _: "is unconfined")
    assert "caution" in attestation_report.verify(home, (kept / "report.json").read_bytes(), "a nonce")


@pytest.mark.parametrize("name", CALLABLES)
def test_a_call_takes_what_it_took_and_requires_no_more(name):
    parameters = dict(inspect.signature(pkgutil.resolve_name(name)).parameters)
    parameters.pop("self", None)
    pinned = CALLABLES[name]
    in_order, by_name = (part.replace("?", "").split() for part in pinned.partition("*")[::2])
    either_way = [key for key, param in parameters.items() if param.kind is param.POSITIONAL_OR_KEYWORD]
    assert either_way[: len(in_order)] == in_order
    assert parameters.keys() >= set(by_name)
    for key, param in parameters.items():
        if param.default is param.empty and param.kind not in (param.VAR_POSITIONAL, param.VAR_KEYWORD):
            assert key in pinned.split(), f"{key} has become required"


def test_the_packages_export_what_they_did():
    for package in ("grt", "grt.sealed", "grt.training"):
        inside = (name.removeprefix(f"{package}.") for name in CALLABLES if name.startswith(f"{package}."))
        names = {name.partition(".")[0] for name in inside} - {"backend", "cluster", "sealed", "training"}
        assert names <= set(importlib.import_module(package).__all__)
    assert {"Error", "SizeRefused", "BoundExceeded", *EXIT_CODES} <= set(grt.__all__)


def test_what_holds_a_tee_is_a_context_manager():
    for name in ("grt.Session", "grt.sealed.Job", "grt.training.Trainer"):
        assert issubclass(pkgutil.resolve_name(name), contextlib.AbstractContextManager)


@pytest.mark.parametrize("name", TUPLES)
def test_a_result_keeps_its_fields(name):
    fields = TUPLES[name].split()
    assert list(pkgutil.resolve_name(name)._fields[: len(fields)]) == fields


def test_a_trained_model_unpacks_into_three():
    assert len(pkgutil.resolve_name("grt.sealed.results.Trained")._fields) == 3
