"""Implements `grt seal model`, which encrypts a model on its owner's machine, for jobs or for a host."""

import contextlib
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

from typer import Argument, Option

from grt.cli import language_options as language
from grt.cli import options, seal_training
from grt.cli.job_training import refuse_options
from grt.cli.output import ProgressDisplay, check_output, report
from grt.errors import InputError

if TYPE_CHECKING:
    from grt.language.encoder_plan import EncoderPlan
    from grt_trust.jobs.manifest import ModelCard

_Summary = tuple[dict[str, object], str]  # keys for `--json`, and the end of the command's message


def model(
    source: Annotated[
        str,
        Argument(
            metavar="MODEL",
            help="An ONNX file, zoo:NAME, a .gguf file, or hf:NAME for a hub name or a model's folder.",
        ),
    ],
    output: options.Output,
    shape: options.Shapes = None,
    dim: options.Dims = None,
    bound: options.Bounds = None,
    pin: options.Pins = None,
    state: Annotated[
        list[str] | None, Option(metavar="OUTPUT=INPUT", help="Feed an output back, inside the TEE.")
    ] = None,
    context: language.Context = None,
    quantise: language.Quantise = None,
    cache_type: language.CacheType = None,
    conversations: Annotated[
        int | None,
        Option(
            metavar="N",
            help="A language model's conversations that a host serves at once, or 0 for jobs alone. "
            "[default: 8, or fewer if their caches are large]",
        ),
    ] = None,
    adapter: language.Adapter = None,
    adapter_rank: Annotated[
        int | None,
        Option(metavar="N", help="Leave room for a sealed adapter of up to this rank, for `grt host`."),
    ] = None,
    adapter_module: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="Leave that room only in these modules, as q_proj,v_proj. [default: all-linear]",
        ),
    ] = None,
    tokenizer: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="A hub name or a folder. It makes an ONNX encoder give embeddings, or replaces a language "
            "model's own tokeniser. With --train, the parties' texts are tokenised by it.",
        ),
    ] = None,
    pooling: Annotated[
        str | None,
        Option(
            metavar="KIND", help="Embeddings: mean, cls or last. [default: as the model or its files say]"
        ),
    ] = None,
    normalise: Annotated[
        bool | None,
        Option(
            "--normalise/--no-normalise",
            help="Embeddings: scale each to a length of 1. [default: as the model's files say, or else yes]",
            show_default=False,
        ),
    ] = None,
    hide_architecture: Annotated[
        bool, Option("--hide-architecture", help="Encrypt the skeleton too. Only `grt host` can then run it.")
    ] = False,
    card_file: Annotated[
        Path | None,
        Option("--card", metavar="FILE", help="Write its card too: a hidden model's adapter needs that."),
    ] = None,
    train: Annotated[bool, Option("--train", help="For joint training, and not for inference.")] = False,
    loss: Annotated[
        str | None,
        Option(
            metavar="KIND",
            help="Training: cross-entropy (default), token-cross-entropy, binary-cross-entropy or "
            "squared-error.",
        ),
    ] = None,
    optimiser: Annotated[
        str | None,
        Option(
            "--optimiser",
            "--optimizer",
            metavar="KIND",
            help="Training: sgd, adam or adamw. [default: sgd; adamw with --lora]",
        ),
    ] = None,
    batch: Annotated[
        int | None,
        Option(
            metavar="N",
            help="Training: examples run at once. [default: the model's own or 32; 4 with --lora]",
        ),
    ] = None,
    freeze: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Training: leave these weights as they are; * is a wildcard."),
    ] = None,
    also_train: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Training: stored tensors to train, beside the layers' own."),
    ] = None,
    lora: seal_training.Rank = None,
    lora_alpha: seal_training.Alpha = None,
    lora_module: seal_training.Modules = None,
    length: seal_training.Length = None,
    architecture: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="Training: also write the model without weights, for the parties' check."
        ),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Split a model and encrypt its weights, for a sealed job or for `grt host`."""
    from grt.files import whole_file
    from grt.sealed import Party
    from grt.training import TrainingStep

    shapes = options.parse_shapes(shape)
    dims = options.parse_dims(dim)
    bounds = options.parse_bounds(bound)
    pins = options.parse_pins(pin)
    feedback = dict(options.parse_pairs(state, "--state OUTPUT=INPUT"))
    sources = (*map(language.local_path, (source, tokenizer or source)), *options.input_paths(pin))
    check_output(output, *sources)
    written = {output.resolve(): "--output"}
    for option, path in (("--card", card_file), ("--architecture", architecture)):
        if path:
            check_output(path, *sources)
            if (other := written.setdefault(path.resolve(), option)) != option:
                raise InputError(f"{option} and {other} name the same file; give two")
    _check_room_for_adapter(adapter, adapter_rank, adapter_module, conversations)
    if is_language := language.is_language_model(source):
        _check_language_options(conversations, hide_architecture, tokenizer)
    else:
        language.refuse_without_prefix(source)
        language.refuse_language_options(
            context=context, quantise=quantise, cache_type=cache_type, conversations=conversations
        )
        language.refuse_language_options(adapter=adapter, adapter_rank=adapter_rank)
    seal_training.check_lora(
        is_language, train, lora, lora_alpha=lora_alpha, lora_module=lora_module, length=length
    )
    if lora is not None:
        refuse_options("--lora, which takes --length", context=context, shape=shape, dim=dim)
        refuse_options("--lora", cache_type=cache_type, conversations=conversations, adapter=adapter)
        refuse_options("--lora", adapter_rank=adapter_rank, freeze=freeze, also_train=also_train)
        refuse_options("--lora, whose loss is token-cross-entropy", loss=loss)
    if train:
        refuse_options("training", bound=bound, pin=pin, state=state)
        refuse_options("training", hide_architecture=hide_architecture)
    else:
        refuse_options(
            "inference, only for --train",
            loss=loss,
            optimiser=optimiser,
            batch=batch,
            freeze=freeze,
            also_train=also_train,
            architecture=architecture,
        )
    if is_language or train or tokenizer is None:
        kind = "training" if train else "this model, only for an ONNX encoder with --tokenizer"
        refuse_options(kind, pooling=pooling, normalise=normalise, no_normalise=normalise is False)
    else:
        refuse_options("an encoder with --tokenizer", state=state)
    party = Party()
    seal = partial(
        party.seal_model,
        path=output,
        pin=pins,
        state=feedback,
        bounds=bounds,
        hide_architecture=hide_architecture,
    )
    summary: _Summary = {}, ""
    with ProgressDisplay() as progress:
        progress.stage("sealing the model")
        if lora is not None:
            tuning = seal_training.lora_step(
                source,
                lora,
                alpha=lora_alpha,
                modules=lora_module,
                length=length,
                quantise=quantise,
                tokenizer=tokenizer,
                optimiser=optimiser,
                batch=batch,
            )
            with language.reporting_faults():
                card, summary = seal_training.seal(party, tuning, output, architecture)
        elif train:
            step = TrainingStep(
                options.model_source(source),
                loss=loss or "cross-entropy",
                optimiser=optimiser or "sgd",
                batch=batch,
                freeze=freeze or (),
                also_train=also_train or (),
                shapes=shapes,
                dims=dims,
                tokeniser=language.tokeniser(tokenizer).pack() if tokenizer else b"",
            )
            card, summary = seal_training.seal(party, step, output, architecture)
        elif is_language:
            from grt_models.language import AdapterShape, build_lazily

            modules = language.module_names(adapter_module)
            room = None if adapter_rank is None else AdapterShape(adapter_rank, modules)
            with language.opening(source) as files, _saying_warnings(progress):
                network = build_lazily(
                    files,
                    language.USUAL_CONTEXT if context is None else context,
                    quantise=quantise,
                    cache=cache_type,
                    at_most=context is None,
                    stages=() if hide_architecture or room else ("prefill", "decode"),
                    slots=conversations,
                    adapter=room if adapter is None else language.adapter(adapter),
                )
                packed = b"" if conversations == 0 else _pack_tokeniser(source, tokenizer, hide_architecture)
                card = seal(network, shapes=shapes, dims=dims, tokeniser=packed)
            summary = _summarise_language_model(card)
        elif tokenizer is not None:
            from grt.language.encoder_files import EncoderFiles
            from grt.language.encoder_plan import plan_encoder
            from grt.language.tokeniser import Tokeniser
            from grt.model import Model

            encoder, name = options.model_source(source), language.local_path(tokenizer)
            words, settings = Tokeniser(name), EncoderFiles(name)
            with _saying_warnings(progress):
                plan = plan_encoder(
                    Model.load(encoder),
                    settings,
                    words.pad_token,
                    shapes,
                    dims,
                    pins,
                    bounds,
                    pooling,
                    normalise,
                )
                tied = cast(Any, plan.shapes)  # Unlike a `range`, these sizes are shared among the inputs.
                card = seal(encoder, shapes=tied, tokeniser=words.pack(plan.embedding))
            summary = _summarise_encoder(plan)
        else:
            with _saying_warnings(progress):
                card = seal(options.model_source(source), shapes=shapes, dims=dims)
    if card_file:
        with whole_file(card_file) as file:
            file.write(card.encode())
    facts = {"owner": party.name, "model": card.digest(), "skeleton_hash": card.skeleton_hash}
    hosting = {"hidden": hide_architecture, "tokeniser": card.tokeniser is not None}
    hidden = ", with its architecture hidden" if hide_architecture else ""
    text = f"sealed {party.name}'s model {card.digest()[:16]} in {output}{hidden}{summary[1]}"
    report(as_json, facts | hosting | summary[0], text)


def _check_language_options(conversations: int | None, hidden: bool, tokenizer: str | None) -> None:
    from grt_models.language.batch import MAX_SLOTS

    if conversations is not None and not 0 <= conversations <= MAX_SLOTS:
        raise InputError(
            f"--conversations must be 1 to {MAX_SLOTS}, or 0 for jobs alone, not {conversations}"
        )
    if conversations == 0 and (hidden or tokenizer is not None):
        option = "--hide-architecture" if hidden else "--tokenizer"
        raise InputError(
            f"--conversations 0 is for jobs alone, and {option} for a host; leave out one of them"
        )


def _check_room_for_adapter(
    adapter: str | None, rank: int | None, modules: list[str] | None, conversations: int | None
) -> None:
    if rank is None:
        if modules:
            raise InputError(
                "--adapter-module says where the room for an adapter is; give --adapter-rank too"
            )
    elif adapter is not None:
        raise InputError("--adapter seals one now, and --adapter-rank leaves room for a later one; give one")
    elif conversations == 0:
        raise InputError("--conversations 0 is for jobs alone, and --adapter-rank for a host; give one")


@contextlib.contextmanager
def _saying_warnings(progress: ProgressDisplay) -> Iterator[None]:
    with warnings.catch_warnings(record=True) as caveats:
        yield
    for caveat in caveats:
        progress.say(str(caveat.message))


def _pack_tokeniser(source: str, other: str | None, hidden: bool) -> bytes:
    """Returns a language model's tokeniser, or nothing if its own is unusable and jobs can still run it."""
    if other is not None:
        tokeniser = language.tokeniser(other)
        packed = tokeniser.pack()
    else:
        try:
            tokeniser = language.tokeniser(source)
            packed = tokeniser.pack()
        except InputError as error:
            if hidden:
                advice = "a hidden model needs a tokeniser, which --tokenizer NAME can supply"
                raise InputError(f"{advice}: {error}") from None
            note = "jobs can run this model, but nobody can chat with it unless you give --tokenizer NAME"
            warnings.warn(f"note: {note}: {error}", stacklevel=1)
            return b""
    if not tokeniser.has_template:
        warnings.warn("note: the model has no chat template, so it takes only plain prompts", stacklevel=1)
    return packed


def _summarise_language_model(card: "ModelCard") -> _Summary:
    if not card.batching:
        return {"conversations": 0}, ", for jobs alone"
    (slots,) = (tensor.shape[0] for tensor in card.outputs if tensor.name == "batch.tokens")
    context = card.batching.context
    served = "1 conversation" if slots == 1 else f"{slots} conversations"
    text = f"\na host can serve {served} at once, of up to {context:,} tokens"
    if room := card.batching.adapter:
        text += f"\nit has room for an adapter of rank {room.rank} in {len(room.modules)} modules"
    return {"conversations": slots, "context": context}, text


def _summarise_encoder(plan: "EncoderPlan") -> _Summary:
    embedding = plan.embedding
    facts: dict[str, object] = {
        "output": embedding.output,
        "pooling": embedding.pooling,
        "normalised": embedding.normalise,
        "context": embedding.max_tokens,
        "batch": plan.batch,
    }
    pooled = f"pooled by {embedding.pooling}" if embedding.pooling else "pooled by the model"
    return facts, (
        f"\nits embeddings are {embedding.output}, {pooled} and {'' if embedding.normalise else 'not '}"
        f"normalised, for texts of up to {embedding.max_tokens:,} tokens in batches of up to {plan.batch:,}"
    )
