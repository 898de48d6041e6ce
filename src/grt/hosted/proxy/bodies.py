"""Reads the bodies of OpenAI's requests.

A parameter is implemented, or cannot change the answer, or is refused unless its value asks for nothing.
Clients send many such values, and send earlier answers back with all their empty fields. Every field has a
type, so nothing that nests deeper than a message's parts is accepted.
"""

import dataclasses
import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from grt.errors import InputError
from grt.hosted.embeddings import MAX_INPUTS
from grt.hosted.proxy.errors import ApiError, invalid
from grt.sealed.sampling import Sampling

MAX_BODY_SIZE = 4 << 20
MAX_MESSAGES = 4096
MAX_CHOICES = 128  # of all a request's prompts together
MAX_STOPS = 16
MAX_STOP_LENGTH = 256

# The parameters that are not implemented, with the values that ask for nothing, beside the empty ones.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "logprobs": (False,),
    "modalities": (["text"],),
    "reasoning_effort": ("none",),
    "response_format": ({"type": "text"},),
    "tool_choice": ("none", "auto"),
    "top_logprobs": (0,),
    "verbosity": ("medium",),
}
_EMPTY: tuple[object, ...] = (None, "", [], {})

_Count = Annotated[int, Meta(ge=1)]
_Stop = Annotated[str, Meta(max_length=MAX_STOP_LENGTH)]
Text = str | list[int]  # as it is written, or as tokens
_Texts = str | list[str | int | list[int]]


class _Object(msgspec.Struct, kw_only=True):
    pass


class _TextPart(_Object):
    type: Literal["text"]
    text: str
    prompt_cache_breakpoint: dict[str, str] = {}  # Every start of a prompt can be reused anyway.


class _Message(_Object):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_TextPart]


class _StreamOptions(_Object):
    include_usage: bool = False
    include_obfuscation: bool = False  # This would pad the events, which do not cross the host's link.


class _Body(_Object, kw_only=True):
    model: str = ""  # There is only one, and a user need change nothing but the base URL.
    user: str = ""


class GenerationBody(_Body, kw_only=True):
    max_tokens: _Count | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=MAX_STOPS)] = []
    stream: bool = False
    stream_options: _StreamOptions = msgspec.field(default_factory=_StreamOptions)
    prompt_cache_key: str = ""
    # These are the fields of `Sampling`.
    temperature: float = 1
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    seed: int | None = None
    # These cannot change the answer.
    metadata: dict[str, str] = {}
    parallel_tool_calls: bool = True
    prompt_cache_options: dict[str, str] = {}
    prompt_cache_retention: str = ""
    safety_identifier: str = ""
    service_tier: str = ""
    store: bool = False

    def stops(self) -> list[str]:
        return [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop) if stop]

    def samplings(self) -> list[Sampling]:
        """Returns the settings of each of a prompt's `n` choices, whose seeds count up from the one given."""
        settings = {field.name: getattr(self, field.name) for field in dataclasses.fields(Sampling)}
        if self.top_k == -1:  # vLLM's clients ask for no limit like this.
            settings["top_k"] = 0
        for name, value in settings.items():
            try:
                Sampling(**{name: value})
            except InputError as error:
                raise invalid(name, str(error)) from None
        seeds = [None if self.seed is None else (self.seed + number) % (1 << 64) for number in range(self.n)]
        return [dataclasses.replace(Sampling(**settings), seed=seed) for seed in seeds]


class ChatBody(GenerationBody, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    max_completion_tokens: _Count | None = None

    def __post_init__(self) -> None:
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise invalid("max_tokens", "max_tokens and max_completion_tokens differ; give only one")
        self.max_tokens = self.max_tokens or self.max_completion_tokens

    def conversation(self) -> list[dict[str, str]]:
        """Returns the messages as chat templates take them."""
        return [
            {
                "role": "system" if each.role == "developer" else each.role,
                "content": each.content
                if isinstance(each.content, str)
                else "".join(part.text for part in each.content),
            }
            for each in self.messages
        ]


class CompletionBody(GenerationBody, kw_only=True):
    prompt: _Texts
    max_tokens: _Count | None = 16

    def prompts(self) -> list[Text]:
        return _listed(self.prompt, "prompt", MAX_CHOICES // self.n)


class EmbeddingBody(_Body, kw_only=True):
    input: _Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: _Count | None = None

    def inputs(self) -> list[Text]:
        return _listed(self.input, "input", MAX_INPUTS)


Parsed = TypeVar("Parsed", bound=_Body)
_INNER: dict[str, type[_Object]] = {
    "messages": _Message,
    "content": _TextPart,
    "stream_options": _StreamOptions,
}


def parse(data: bytes, kind: type[Parsed]) -> Parsed:
    """Raises ApiError, which names the parameter that is at fault."""
    try:
        fields = msgspec.json.decode(data)
    except RecursionError:
        raise invalid(None, "the body nests too deeply; send a plain request", "invalid_json") from None
    except ValueError as error:
        raise invalid(None, f"the body is not valid JSON ({error})", "invalid_json") from None
    if not isinstance(fields, dict):
        raise invalid(None, "the body must be a JSON object", "invalid_json")
    try:
        return msgspec.convert(_without_neutral(fields, kind, ""), kind)
    except msgspec.ValidationError as error:
        raise _misfit(str(error)) from None


def _without_neutral(fields: dict[str, Any], kind: type[_Object], path: str) -> dict[str, Any]:
    """Returns the fields that `kind` has, less the nulls. Refuses any other that asks for something."""
    if kind is _TextPart and fields.get("type", "text") != "text":
        message = f"{path}type must be 'text', since the model reads nothing else; leave that part out"
        raise invalid(f"{path}type", message, "unsupported_value")
    kept: dict[str, Any] = {}
    for name, value in fields.items():
        param = f"{path}{name:.60}"
        if name not in kind.__struct_fields__:
            # The types must agree, since `logprobs: 0` asks for something, and `logprobs: false` does not.
            if not any(
                type(value) is type(each) and value == each for each in _EMPTY + _NEUTRAL.get(name, ())
            ):
                raise invalid(param, f"{param} is not supported; leave it out", "unsupported_parameter")
        elif (inner := _INNER.get(name)) and isinstance(value, dict):
            kept[name] = _without_neutral(value, inner, f"{param}.")
        elif inner and isinstance(value, list):
            kept[name] = [
                _without_neutral(item, inner, f"{param}[{index}].") if isinstance(item, dict) else item
                for index, item in enumerate(value)
            ]
        elif value is not None:
            kept[name] = value
    return kept


def _misfit(complaint: str) -> ApiError:
    """Rewords one of msgspec's errors, whose text alone says where it is."""
    cause, found, place = complaint.rpartition(" - at `$.")
    cause, param = (cause, place.removesuffix("`")) if found else (complaint, "")
    if missing := re.fullmatch(r"Object missing required field `(\w+)`", cause):
        param = f"{param}.{missing[1]}".lstrip(".")
        return invalid(param, f"{param} is missing; give it", "missing_required_parameter")
    return invalid(param or None, f"{param or 'the body'} is invalid: {cause[:1].lower()}{cause[1:200]}")


def _listed(given: _Texts, param: str, most: int) -> list[Text]:
    """Returns the texts of a parameter that holds one or several."""
    if isinstance(given, str):
        return [given]
    tokens = [item for item in given if isinstance(item, int)]
    texts = [item for item in given if not isinstance(item, int)]
    if bool(tokens) == bool(texts):
        raise invalid(param, f"{param} must be a string, a list of tokens, or a list of one or more of those")
    if len(texts) > most:
        raise invalid(
            param, f"{param} has {len(texts):,} texts, and the limit is {most:,}; send fewer at once"
        )
    return texts or [tokens]
