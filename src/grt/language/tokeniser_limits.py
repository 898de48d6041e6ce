"""Bounds the work of a tokeniser that comes from someone else.

The library runs a tokenizer.json as a program of steps, each of which may lengthen its text. A few small
steps could thus ask for all of the user's memory.
"""

import base64
import math
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

MAX_TOKEN_LENGTH = 4096
MAX_STEPS = 64
MAX_GROWTH = 4096  # on paper, where every step does its worst to every character

_MAX_STAGE_SIZE = 1 << 20  # SentencePiece's table of characters takes a third of this.
_MAX_POST_PROCESSOR_SIZE = 8 << 10
_LISTS = ("normalizers", "pretokenizers", "decoders", "processors")
_DOUBLING = ("ByteLevel", "Metaspace", "BertNormalizer", "BPEDecoder", "CTC", "WordPiece")
_COMPATIBLE_FORMS = ("NFKC", "NFKD")
_COMPATIBLE_GROWTH = 11  # Unicode's own bound, in UTF-8


class _Stages(msgspec.Struct):
    normalizer: msgspec.Raw = msgspec.Raw(b"null")
    pre_tokenizer: msgspec.Raw = msgspec.Raw(b"null")
    post_processor: msgspec.Raw = msgspec.Raw(b"null")
    decoder: msgspec.Raw = msgspec.Raw(b"null")


def require_within_limits(definition: bytes, tokens: Iterable[str]) -> None:
    """Raises ValueError if a tokenizer.json, which has these tokens, is past a limit."""
    if max(map(len, tokens), default=0) > MAX_TOKEN_LENGTH:
        raise ValueError(f"it has a token of more than {MAX_TOKEN_LENGTH:,} characters")
    stages = msgspec.json.decode(definition, type=_Stages)
    if len(stages.post_processor) > _MAX_POST_PROCESSOR_SIZE:
        raise ValueError(f"its post-processor is above {_MAX_POST_PROCESSOR_SIZE >> 10} KiB")
    for chain in ((stages.normalizer, stages.pre_tokenizer), (stages.post_processor,), (stages.decoder,)):
        if sum(map(len, chain)) > _MAX_STAGE_SIZE:
            raise ValueError(f"its steps are above {_MAX_STAGE_SIZE >> 20} MiB")
        steps = [step for stage in chain for step in _steps(msgspec.json.decode(stage))]
        if len(steps) > MAX_STEPS:
            raise ValueError(f"it has more than {MAX_STEPS} steps")
        if math.prod(map(_growth, steps)) > MAX_GROWTH:
            raise ValueError(f"its steps could make a text more than {MAX_GROWTH:,} times as long")


def _steps(stage: Any) -> Iterator[dict[str, Any]]:
    if isinstance(stage, dict):
        yield stage
        for name in _LISTS:
            for step in stage.get(name) or ():
                yield from _steps(step)


def _growth(step: dict[str, Any]) -> int:
    """Returns about the most by which a step multiplies a text's size. The library may need no `type`."""
    if table := step.get("precompiled_charsmap"):
        data = base64.b64decode(table)  # It holds a trie's size (4), the trie, and the replacements.
        return max(1, *map(len, data[4 + int.from_bytes(data[:4], "little") :].split(b"\0")))
    if step.get("type") in _COMPATIBLE_FORMS:
        return _COMPATIBLE_GROWTH
    added = len(step.get("content") or step.get("prepend") or "")
    return (1 + added) * (2 if step.get("type") in _DOUBLING else 1)
