"""Implements `grt seal`, which encrypts a party's model, data set, inputs or prompt for a sealed job.

That runs on the party's own machine, before anything reaches the host. `grt seal weights` alone needs no job,
and runs on the device. Each public function is one command, and its docstring is the help text.
"""

from typing import Annotated

from typer import Argument, Option

from grt.cli import language_options as language
from grt.cli import options
from grt.cli.output import ProgressDisplay, check_output, report, size_text
from grt.cli.seal_adapter import adapter
from grt.cli.seal_data import data
from grt.cli.seal_model import model
from grt.cli.trust_display import warn_unless_endorsed
from grt.errors import InputError
from grt.home.folder import Home
from grt.tee.platforms import DEFAULT_PLATFORM

__all__ = ["adapter", "data", "inputs", "model", "prompt", "weights"]

_Number = Annotated[
    int | None, Option(min=1, metavar="N", help="The request's number. [default: one more than the last]")
]


def inputs(
    manifest: options.ManifestFile,
    output: options.Output,
    inputs: options.Inputs = None,
    stacked: Annotated[
        bool, Option("--stacked", help="Each array has one more axis in front, with a record for each step.")
    ] = False,
    record: Annotated[
        list[str] | None,
        Option(metavar="IN", help="In place of --input: one record, with its own shapes. May be repeated."),
    ] = None,
    number: _Number = None,
    as_json: options.Json = False,
) -> None:
    """Encrypt this party's inputs for one request."""
    from grt.sealed import Party
    from grt.sealed.manifests import parse_manifest, require_inference
    from grt.tensors.npz import load_inputs

    if record and (inputs or stacked):
        raise InputError("each --record holds all of one record's inputs; leave out --input and --stacked")
    check_output(output, manifest, *options.input_paths(inputs), *options.input_paths(record))
    party = Party()
    job = options.read_document(manifest, "manifest")
    names = require_inference(parse_manifest(job)).inputs_of(party.name)
    feeds = load_inputs(inputs or (), names)
    records = [load_inputs([file], names) for file in record] if record else [feeds]
    if stacked:
        lengths = {array.shape[:1] for array in feeds.values()}
        if len(lengths) != 1 or lengths == {()}:
            raise InputError("with --stacked, all the arrays need a first axis of the same length")
        records = [dict(zip(feeds, arrays, strict=True)) for arrays in zip(*feeds.values(), strict=True)]
    number = party.seal_inputs(job, records, output, number)
    report(as_json, {"number": number, "records": len(records)}, f"sealed request {number} in {output}")


def prompt(
    manifest: options.ManifestFile,
    text: Annotated[str, Argument(metavar="TEXT")],
    output: options.Output,
    tokenizer: Annotated[str, Option(metavar="NAME", help="The model's hub name, a folder or a .gguf file.")],
    max_new_tokens: language.MaxNewTokens = 64,
    raw: language.Raw = False,
    temperature: language.Temperature = None,
    top_k: language.TopK = 0,
    top_p: language.TopP = 1,
    min_p: language.MinP = 0,
    repetition_penalty: language.RepetitionPenalty = None,
    presence_penalty: language.PresencePenalty = 0,
    frequency_penalty: language.FrequencyPenalty = 0,
    seed: language.SamplingSeed = None,
    number: _Number = None,
    as_json: options.Json = False,
) -> None:
    """Tokenise a prompt for a language model, and encrypt it as one request."""
    from grt.sealed import Party, Sampling, prompt_records

    sampling = Sampling(
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty,
        seed=seed,
    )
    check_output(output, manifest, language.local_path(tokenizer))
    party = Party()
    job = options.read_document(manifest, "manifest")
    tokens = language.encode_prompt(language.tokeniser(tokenizer), text, raw)
    number = party.seal_inputs(job, prompt_records(job, tokens, max_new_tokens, sampling), output, number)
    report(as_json, {"number": number, "tokens": len(tokens)}, f"sealed request {number} in {output}")


def weights(
    model: options.ModelArgument,
    output: options.Output,
    shape: options.Shapes = None,
    dim: options.Dims = None,
    pin: options.Pins = None,
    bound: options.Bounds = None,
    platform: options.Platform = DEFAULT_PLATFORM,
    as_json: options.Json = False,
) -> None:
    """Encrypt a model's weights for this device's TEE alone. The result takes the model's place."""
    from grt.inference.seal_weights import seal_weights

    shapes = options.parse_shapes(shape)
    dims = options.parse_dims(dim)
    bounds = options.parse_bounds(bound)
    check_output(output, model, *options.input_paths(pin))
    with ProgressDisplay() as progress:
        progress.stage("sealing the weights")
        source = options.model_source(model)
        facts = seal_weights(
            source, output, shapes, dims=dims, pin=options.parse_pins(pin), bounds=bounds, platform=platform
        )
    warn_unless_endorsed(
        Home.locate(), ["device"], "these weights will not open once it is: seal them again then"
    )
    report(as_json, facts, f"sealed {size_text(facts['weight_bytes'])} of weights to this device in {output}")
