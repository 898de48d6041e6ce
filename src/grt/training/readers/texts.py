"""Tokenises a table's texts and conversations, for a language model or for an encoder."""

import array
import hashlib
import math
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from grt.errors import InputError
from grt.tensors.arrays import Array, listing
from grt.training.readers.examples import (
    DataFile,
    ExampleKind,
    Examples,
    in_blocks,
    name_list,
    whole_number_type,
)
from grt.training.readers.labels import USUAL_LABELS
from grt.training.readers.rows import Row, Table, folded, shown
from grt_trust.jobs.training_manifest import IGNORED_LABEL

if TYPE_CHECKING:
    from grt.language.training_tokeniser import Lesson, TrainingTokeniser

USUAL_TEXTS = ("text", "sentence", "messages", "prompt", "completion")

_HALVES_OF_PAIRS = {"text_pair", "question"}  # Beside one of these, a usual text may be the other half.
_ENCODER_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_TOKEN_INPUTS = ("tokens", "input_ids")
_ROBERTAS_PADDING = 1  # Some models that pad with this token count positions from the number after it.
_ENOUGH_LABELS = 8  # Fewer could equal their tokens by chance.


def _tokeniser(source: DataFile, kind: ExampleKind) -> tuple["TrainingTokeniser", str]:
    """Returns the tokeniser, and its digest. That of the model's own is the one on the model's card."""
    from grt.language.tokeniser import Tokeniser
    from grt.language.training_tokeniser import TrainingTokeniser

    own = None
    if (given := source.tokeniser) is not None:
        own = TrainingTokeniser.of(given if isinstance(given, Tokeniser) else Tokeniser(os.fspath(given)))
    if kind.tokeniser:
        bound = TrainingTokeniser.unpack(kind.tokeniser)
        if own and own.digest() != bound.digest():
            raise InputError("the model comes with a tokeniser, and it is another one; leave out --tokenizer")
        return bound, hashlib.sha256(kind.tokeniser).hexdigest()
    if own is None:
        raise InputError(
            "the model comes with no tokeniser for its texts; give --tokenizer its folder or hub name"
        )
    return own, own.digest()


def _text(row: Row, column: str) -> str:
    cell = row.get(column)
    if cell is None or (isinstance(cell, str) and not cell.strip()):
        raise InputError(f"{column!r} has no text; fill it in, or remove the example")
    if not isinstance(cell, str):
        raise InputError(f"{column!r} holds {shown(cell)}, which is not text; correct it, or give --text")
    return cell


class EncoderColumns:
    """A column of text, or a pair of them, as the inputs of a model such as BERT."""

    @staticmethod
    def suits(table: Table, source: DataFile, kind: ExampleKind) -> bool:
        """Returns whether the table's text is to be tokenised, and not its numbers read."""
        takes_tokens = any(field.name == "input_ids" for field in kind.fields)
        has_tokens = "input_ids" in table.columns or bool(source.features)
        return bool(source.text) or (takes_tokens and not has_tokens)

    def __init__(self, table: Table, others: Sequence[str], source: DataFile, kind: ExampleKind) -> None:
        fields = kind.fields[:-1]
        self._names = [field.name for field in fields]
        sizes = {math.prod(field.shape) for field in fields}
        if "input_ids" not in self._names or set(self._names) - set(_ENCODER_INPUTS) or len(sizes) > 1:
            raise InputError(
                f"text gives {listing(_ENCODER_INPUTS)} of one length, and the model takes "
                f"{listing(self._names)}; give its inputs as numbers"
            )
        (self._length,) = sizes
        usual = [name for name in USUAL_TEXTS[:2] if name in others][:1]
        if not _HALVES_OF_PAIRS.isdisjoint(others):
            usual = []
        self.columns = table.find(name_list(source.text), "--text") or usual or list(others)
        if not 0 < len(self.columns) <= (2 if source.text else 1):
            raise InputError(
                f"which of the columns {listing(others)} in {table.path!r} holds the text? "
                "Name one, or a pair, with --text"
            )
        self.tokeniser: str | None
        self._tokeniser, self.tokeniser = _tokeniser(source, kind)
        if "position_ids" in self._names and self._tokeniser.encoder_padding == _ROBERTAS_PADDING:
            raise InputError(
                "the model takes 'position_ids', which with a tokeniser like RoBERTa's may start at 0 or "
                "at 2; have it exported without that input, or give its inputs as numbers"
            )
        highest = {"input_ids": self._tokeniser.size - 1, "position_ids": self._length}
        self.types = [whole_number_type(0, highest.get(name, 255)) for name in self._names]

    def see(self, number: int, row: Row) -> bool:
        return self._tokeniser.encoder_inputs([_text(row, name) for name in self.columns], self._length)[1]

    def read(self, row: Row) -> list[Array]:
        inputs, _ = self._tokeniser.encoder_inputs([_text(row, name) for name in self.columns], self._length)
        return [np.array(inputs[name]) for name in self._names]


def _labels_each_token(kind: ExampleKind) -> bool:
    """Returns whether the step takes tokens, with a label for each, as that of a language model does."""
    *inputs, labels = kind.fields
    names = {field.name for field in inputs}
    takes_tokens = not names.isdisjoint(_TOKEN_INPUTS) and names <= {*_TOKEN_INPUTS, *_ENCODER_INPUTS}
    return bool(kind.classes) and takes_tokens and all(field.shape == labels.shape for field in inputs)


def is_for_language_model(table: Table, source: DataFile, kind: ExampleKind) -> bool:
    """Returns whether the step has a label for each token, and the table gives only texts."""
    if not _labels_each_token(kind):
        return False
    names = {field.name for field in kind.fields[:-1]}
    if "token_type_ids" in names:  # An encoder takes its labels from the table, if that has any.
        return not source.label and not source.features and {*names, *USUAL_LABELS}.isdisjoint(table.columns)
    is_labelled = "labels" in table.columns and bool(names & set(table.columns))
    has_tokens = is_labelled or bool(source.features or source.label)
    return bool(source.text) or not has_tokens


def require_shifted_labels(title: str, block: Sequence[Array], kind: ExampleKind) -> None:
    """Refuses labels that copy the tokens, as those for transformers do, whose models shift them."""
    labels = block[-1]
    for field, tokens in zip(kind.fields, block, strict=True):
        if (
            kind.loss == "token-cross-entropy"
            and field.name in _TOKEN_INPUTS
            and tokens.shape == labels.shape
        ):
            counted = labels != IGNORED_LABEL
            if counted.sum() >= _ENOUGH_LABELS and (tokens == labels)[counted].all():
                raise InputError(
                    f"the labels in {title} equal its {field.name!r}, so the model would learn to copy; "
                    f"make each label the next token and the last {IGNORED_LABEL}, or give the texts"
                )


def takes_plain_text(kind: ExampleKind) -> bool:
    """Returns whether the model has a result for each token, so that texts need no labels beside them."""
    return _labels_each_token(kind) or _takes_tokens_for_classes(kind)


def _takes_tokens_for_classes(kind: ExampleKind) -> bool:
    lengths = [field.shape for field in kind.fields if field.name in _TOKEN_INPUTS]
    return kind.loss == "cross-entropy" and bool(kind.fields[-1].shape) and lengths[:1] == [(kind.classes,)]


def require_loss_on_last_axis(kind: ExampleKind) -> None:
    """Refuses text for a model with a result for each token, if the loss takes the tokens for the classes."""
    if _takes_tokens_for_classes(kind):
        raise InputError(
            f"the model's loss takes its {kind.classes:,} tokens for the classes; "
            "have it sealed again with --loss token-cross-entropy"
        )


def language_examples(table: Table, source: DataFile, kind: ExampleKind) -> Examples:
    """Goes over the table once, and returns its examples, in which each token's label is the next token.

    A long text makes several examples. A conversation makes one, as its answers mean little without what came
    before: it is cut at the model's length, and left out if no answer begins by then.
    """
    chosen = table.find(name_list(source.text), "--text")
    if len(chosen) > 2:
        raise InputError("--text takes one column, or those of a prompt and its completion; name fewer")
    columns, length = chosen or USUAL_TEXTS, math.prod(kind.fields[0].shape)
    if not set(columns) & set(table.columns):
        raise InputError(
            f"{table.path!r} has the columns {listing(table.columns)}; a language model needs 'text', "
            "'messages', or 'prompt' and 'completion', or else the column that you name with --text"
        )
    tokeniser, digest = _tokeniser(source, kind)
    _require_decoder(kind, tokeniser)
    types = [
        whole_number_type(0, kind.classes - 1 if field.name in _TOKEN_INPUTS else length)
        for field in kind.fields[:-1]
    ] + [whole_number_type(IGNORED_LABEL, kind.classes - 1)]

    def example(inputs: Array, labels: Array) -> list[Array]:
        positions = np.arange(length)
        others = {"attention_mask": positions < len(inputs), "position_ids": positions}
        tokens = _padded(inputs, length, tokeniser.pad_token)
        return [
            *(others.get(it.name, tokens) for it in kind.fields[:-1]),
            _padded(labels, length, IGNORED_LABEL),
        ]

    def records() -> Iterator[tuple[list[list[Array]], bool]]:
        """Yields each row's examples, and whether it was cut."""
        # Without a template, a completion's first space is all that parts it from its prompt.
        for number, row in (table.untrimmed or table.rows)(columns):
            with table.at(number):
                lesson, is_text = _lesson(tokeniser, row, chosen)
                if (highest := max([*lesson.tokens, tokeniser.pad_token])) >= kind.classes:
                    raise InputError(
                        f"the tokeniser gives the token {highest:,}, and the model has only "
                        f"{kind.classes:,}; use the model's own tokeniser, or if the model tags tokens, "
                        "give its inputs and 'labels' as numbers"
                    )
            tokens = np.array(lesson.tokens, np.int64)
            inputs, labels = tokens[:-1], np.where(lesson.learnt, tokens, IGNORED_LABEL)[1:]
            starts = range(0, len(inputs) if is_text else 1, length)
            examples = [
                example(inputs[at:], labels[at:])
                for at in starts
                if (labels[at : at + length] != IGNORED_LABEL).any()
            ]
            yield examples, not is_text and len(inputs) > length

    pieces, cut = array.array("I"), 0
    for examples, was_cut in records():
        pieces.append(len(examples))
        cut += was_cut and bool(examples)
    total, left_out = sum(pieces), pieces.count(0)
    if pieces and not total:
        raise InputError(
            f"nothing in {table.path!r} has a token to learn among its first {length + 1:,}; "
            "shorten the prompts, or have the model sealed for longer examples"
        )

    def blocks(count: int) -> Iterator[list[Array]]:
        stream = (each for examples, _ in records() for each in examples)
        return in_blocks(repr(table.path), stream, total, kind.fields, types, count)

    notes = [*table.notes, "the model learns each next token"]
    if split := sum(count > 1 for count in pieces):
        notes.append(f"texts that are split into examples of {length:,} tokens: {split:,}")
    if cut:
        notes.append(f"conversations that are cut at {length:,} tokens: {cut:,}")
    if left_out:
        notes.append(f"left out, with nothing to learn in their first {length:,} tokens: {left_out:,}")
    tally = {"cut": cut, "left_out": left_out}
    return Examples(
        len(pieces), types, blocks, np.frombuffer(pieces, np.uintc), notes, tally, tokeniser=digest
    )


def _require_decoder(kind: ExampleKind, tokeniser: "TrainingTokeniser") -> None:
    """Refuses a model of BERT's kind, which sees each next token, and so would learn only to copy it.

    A party has no weights to try the model with, so this goes by its inputs and its tokeniser.
    """
    names = [field.name for field in kind.fields[:-1]]
    is_adapted = names == ["tokens"]  # as a `LoraStep` has it, whose model is always a decoder
    if "token_type_ids" in names:
        sign = "takes 'token_type_ids'"
    elif tokeniser.is_for_masked_model and not is_adapted:
        sign = "has a tokeniser with a mask and a closing token"
    else:
        return
    raise InputError(
        f"text teaches each next token, but the model {sign}, as BERT's kind does, which sees that token; "
        f"mask the tokens yourself, and give {listing(names)} and 'labels' as numbers, "
        f"with the label {IGNORED_LABEL} where there is nothing to learn"
    )


def _padded(values: Array, length: int, filler: int) -> Array:
    padded = np.full(length, filler, np.int64)
    padded[: len(values)] = values[:length]
    return padded


def _lesson(tokeniser: "TrainingTokeniser", row: Row, chosen: Sequence[str]) -> tuple["Lesson", bool]:
    """Returns a row's tokens, and whether they are those of a plain text."""
    columns = chosen or _usual_columns(row)
    cells = [row.get(name) for name in columns]
    if all(isinstance(cell, list) for cell in cells):
        *prompts, last = [_messages(cell) for cell in cells]
        prompt = prompts[0] if prompts else []
        return tokeniser.conversation(prompt + last, learn_from=len(prompt)), False
    texts = [_text(row, name) for name in columns]
    if len(texts) == 2:
        return tokeniser.completion(*texts), False
    if columns[0] == "messages":
        raise InputError("'messages' holds text, and not a list of messages; use JSON Lines or Parquet")
    return tokeniser.text(texts[0]), True


def _usual_columns(row: Row) -> Sequence[str]:
    for columns in (["messages"], ["prompt", "completion"], ["text"], ["sentence"]):
        if row.get(columns[-1]) is not None:
            return columns
    raise InputError("it has no 'text', no 'messages' and no 'completion'; add one, or remove the example")


def _messages(cell: Any) -> list[dict[str, Any]]:
    """Returns a conversation's messages, with their keys and roles in the case that templates expect."""
    messages = []
    for number, given in enumerate(cell, 1):
        if not isinstance(given, dict):
            raise InputError(f"message {number} must have a role and a content")
        # Parquet gives each message the keys of all the others, as nulls.
        message = {folded(key): value for key, value in given.items() if value is not None}
        if isinstance(role := message.get("role"), str):
            message["role"] = folded(role)
        parts = message.get("content")
        if isinstance(parts, list) and all(isinstance(it, dict) and it.get("type") == "text" for it in parts):
            texts = [part.get("text") for part in parts]
            message["content"] = "".join(texts) if all(isinstance(it, str) for it in texts) else parts
        messages.append(message)
    return messages
