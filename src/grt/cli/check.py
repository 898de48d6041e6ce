"""Defines the command `grt check`, which says whether a model can be recorded and what that discloses."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from grt.cli import options
from grt.cli.output import ProgressDisplay, report

if TYPE_CHECKING:
    from grt.model.check import Findings

_Facts = dict[str, Any]
_WIDTH = 110
_TITLE_WIDTH = 13


def check(
    model: options.ModelArgument,
    shape: options.Shapes = None,
    dim: options.Dims = None,
    pin: options.Pins = None,
    bound: options.Bounds = None,
    verbose: Annotated[
        bool, Option("--verbose", "-v", help="List every node that the recorder sees.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """List every obstacle to recording a model, or else show all that the recorder would learn of it."""
    from grt.model.check import survey
    from grt.model.disclosure import disclosure

    shapes, dims, pins = options.parse_shapes(shape), options.parse_dims(dim), options.parse_pins(pin)
    with ProgressDisplay() as progress:
        progress.stage("checking the model")
        findings = survey(options.model_source(model), shapes, dims, pins, options.parse_bounds(bound))
        sent = disclosure(findings.skeleton) if findings.skeleton else None
    facts = {
        "recordable": sent is not None,
        "obstacles": [obstacle._asdict() for obstacle in findings.obstacles],
        "unchecked_nodes": findings.unchecked,
        "skeleton": sent,
        "bounds": dict(findings.bounds),
    }
    lines = _obstacles(findings) if sent is None else _disclosed(sent, findings.bounds, verbose)
    report(as_json, facts, "\n".join(lines))
    raise typer.Exit(2 if sent is None else 0)


def _obstacles(findings: "Findings") -> Iterator[str]:
    if findings.lacks_only_sizes:
        yield "The model needs sizes before it can be recorded. `grt run` takes them from its inputs."
    else:
        yield f"The model cannot be recorded: {_counted(len(findings.obstacles), 'obstacle')}."
    for obstacle in findings.obstacles:
        yield f"  {obstacle.node}: {obstacle.message}" if obstacle.node else f"  {obstacle.message}"
    if findings.unchecked:
        yield f"{_counted(findings.unchecked, 'node')} could not be checked until those are removed."
    elif findings.lacks_only_sizes:
        yield "No other obstacle was found."


def _disclosed(sent: _Facts, bounds: Mapping[str, int], verbose: bool) -> Iterator[str]:
    yield f"The model can be recorded. The recorder would get these {sent['bytes']:,} bytes of skeleton:"
    weights = Counter(map(_type, sent["weights"]))
    values = dict.fromkeys(
        f"{node['op']}{_items(source)}"
        for node in sent["nodes"]
        for source in node["inputs"]
        if isinstance(source, dict)
    )
    yield from _row("opset", [str(sent["opset"])])
    yield from _row("operators", (f"{count} {op}" for op, count in sent["operators"].items()))
    yield from _row("inputs", map(_type, sent["inputs"]))
    yield from _row("outputs", map(_type, sent["outputs"]))
    yield from _row("weights", (f"{count} of {kind}" for kind, count in weights.items()))
    yield from _row("values", values)
    yield from _row("pins", (f"input {pin['input']} = {_type(pin)} {_items(pin)}" for pin in sent["pins"]))
    if bounds:
        yield from _row("bounds", (f"{name!r} = {bound}" for name, bound in bounds.items()))
    yield "It gets no name, and of weights and unpinned inputs only the types and shapes."
    if not verbose:
        yield "It also gets each node's attributes and connections, which --verbose lists."
        return
    for role in ("input", "weight"):
        yield from (f"  {_named(tensor)} = {role}" for tensor in sent[f"{role}s"])
    yield from (_node(node, sent["opset"]) for node in sent["nodes"])
    yield "  return " + ", ".join(f"t{tensor['tensor']}" for tensor in sent["outputs"])


def _node(node: _Facts, opset: int) -> str:
    inputs = [
        "-" if source is None else f"t{source}" if isinstance(source, int) else _items(source)
        for source in node["inputs"]
    ]
    attributes = [f"{name}={value!r}" for name, value in node["attributes"].items()]
    note = "" if node["opset"] == opset else f" of opset {node['opset']}"
    return (
        f"  {', '.join(map(_named, node['outputs']))} = {node['op']}({', '.join(inputs + attributes)}){note}"
    )


def _row(title: str, entries: Iterable[str]) -> Iterator[str]:
    """Yields the lines of one titled row. They are broken only between entries."""
    first, *others = list(entries) or ["none"]
    line = f"  {title}".ljust(_TITLE_WIDTH) + first
    for entry in others:
        if len(line) + len(entry) + len(", ,") > _WIDTH:
            yield line + ","
            line = " " * _TITLE_WIDTH + entry
        else:
            line += f", {entry}"
    yield line


def _named(tensor: _Facts) -> str:
    return f"t{tensor['tensor']}: {_type(tensor)}"


def _type(tensor: _Facts) -> str:
    return f"{tensor['dtype']}[{'x'.join(map(str, tensor['shape']))}]"


def _items(value: _Facts) -> str:
    return f"[{','.join(map(str, value['items']))}]"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
