"""Tokenises training data, and says which tokens a language model is to learn.

Only the tokeniser and the chat template write special tokens. Where the data spells one, it stays text, so
that no example can end a turn or begin another's.
"""

import bisect
import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import msgspec

from grt.errors import InputError
from grt.language.packed_tokeniser import TokeniserParts
from grt.language.tokeniser import Tokeniser, valid_messages

# Unicode keeps these for a program's own use. They mark places in a message while the template moves it.
_MARKS = [chr(code) for code in range(0xFDD0, 0xFDF0)]
_ROLES = ("system", "developer", "user", "assistant", "tool")


class Lesson(NamedTuple):
    """Tokens, and for each whether the model is to predict it."""

    tokens: list[int]
    learnt: list[bool]


class TrainingTokeniser(Tokeniser):
    """A tokeniser for one thread, since it changes the library's settings from call to call."""

    @classmethod
    def of(cls, tokeniser: Tokeniser) -> Self:
        """Returns a copy of another tokeniser."""
        copy = cls.__new__(cls)
        copy._load(tokeniser._source, tokeniser._parts)
        return copy

    def digest(self) -> str:
        """Returns a hash of the vocabulary and the template, which no release of the library changes."""
        vocabulary = sorted(self._tokenizer.get_vocab().items())
        return hashlib.sha256(msgspec.json.encode([vocabulary, self._parts.template])).hexdigest()

    @property
    def size(self) -> int:
        """One more than the highest token."""
        return max(self._known_ids) + 1

    @property
    def encoder_padding(self) -> int:
        """The token that fills an encoder's row. Some models look for it, and do not go by the mask.

        RoBERTa's files do not name theirs. GPT-2 has none, so its classifiers are given the end token.
        """
        named = self._parts.named_tokens
        texts = named.get("pad_token", ""), "<pad>", named.get("eos_token", "")
        tokens = map(self._tokenizer.token_to_id, texts)
        return next((token for token in tokens if token is not None), self.pad_token)

    @property
    def is_for_masked_model(self) -> bool:
        """Whether it has a mask token and closes each text, as BERT's does. A decoder's leaves it open."""
        masks = {self._parts.named_tokens.get("mask_token"), "[MASK]", "<mask>"}
        added = self._plain("a", add_special_tokens=True).special_tokens_mask
        return not masks.isdisjoint(self._added_texts) and added[-1:] == [1]

    def text(self, text: str) -> Lesson:
        """Returns a text's tokens, all to be learnt, and then the model's end token if it has one."""
        tokens = self._with_end(self._plain(text, add_special_tokens=True).ids)
        return Lesson(tokens, [True] * len(tokens))

    def completion(self, prompt: str, completion: str) -> Lesson:
        """Returns a prompt as `encode` gives it to the model, and then the completion, which is learnt."""
        if self.has_template:
            return self.conversation(
                [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]
            )
        encoding = self._plain(prompt + completion, add_special_tokens=True)
        start = len(prompt) + self._added_space(prompt)
        first = next((at for at, (_, end) in enumerate(encoding.offsets) if end > start), len(encoding.ids))
        tokens = self._with_end(encoding.ids)
        return Lesson(tokens, [at >= first for at in range(len(tokens))])

    def conversation(self, messages: Sequence[Mapping[str, str]], learn_from: int = 0) -> Lesson:
        """Returns a conversation up to the end of its last answer.

        The assistant's messages from the index `learn_from` are learnt, each with the token that ends it.
        """
        text, answers, spelt = self._render_marked(valid_messages(messages), learn_from)
        self._tokenizer.encode_special_tokens = self._parts.splits_special_tokens
        encoding, shift = self._encoding(text, add_special_tokens=False), self._added_space(text)
        ids = encoding.ids
        starts, ends = ([pair[side] - shift for pair in encoding.offsets] for side in (0, 1))
        learnt = [False] * len(ids)
        for start, end in answers:
            first, last = bisect.bisect_right(ends, start), bisect.bisect_left(starts, end)
            # The turn ends with the next special token, or in a template without one, with white space.
            while last < len(ids) and not text[starts[last] : ends[last]].strip():
                last += 1
            if last < len(ids) and text[starts[last] : ends[last]].strip() in self._added_texts:
                last += 1
            learnt[first:last] = [True] * (last - first)
        lesson = Lesson([], [])
        for at in range(last):
            tokens = [ids[at]]
            if ids[at] in self._special_ids and any(starts[at] <= place < ends[at] for place in spelt):
                tokens = self._plain(text[starts[at] : ends[at]], add_special_tokens=False).ids
            lesson.tokens.extend(tokens)
            lesson.learnt.extend([learnt[at]] * len(tokens))
        return lesson

    def encoder_inputs(self, texts: Sequence[str], length: int) -> tuple[dict[str, list[int]], bool]:
        """Returns an encoder's inputs for a text or a pair, padded or cut to `length`, and if it was cut."""
        if length <= self._tokenizer.num_special_tokens_to_add(len(texts) > 1):
            raise InputError(f"the model's {length} tokens leave no room for text; have it sealed for more")
        encoding = self._plain(*texts, add_special_tokens=True)
        if was_cut := len(encoding.ids) > length:
            self._tokenizer.enable_truncation(length)  # This keeps the special tokens at the end.
            try:
                encoding = self._plain(*texts, add_special_tokens=True)
            finally:
                self._tokenizer.no_truncation()
        encoding.pad(length, pad_id=self.encoder_padding)
        inputs = {"input_ids": encoding.ids, "attention_mask": encoding.attention_mask}
        return inputs | {"token_type_ids": encoding.type_ids, "position_ids": list(range(length))}, was_cut

    def _load(self, source: str, parts: TokeniserParts) -> None:
        super()._load(source, parts)
        if not hasattr(self._tokenizer, "enable_truncation"):  # Release 1 lacks that, and tokens' offsets.
            raise InputError("training on text needs an earlier library; run `pip install 'tokenizers<1'`")

    def _render_marked(
        self, messages: list[dict[str, str]], learn_from: int
    ) -> tuple[str, list[tuple[int, int]], list[int]]:
        """Returns the template's text, where each answer lies in it, and where data spells added tokens."""
        everything = "".join(value for message in messages for value in message.values())
        free = [mark for mark in _MARKS if mark not in everything]
        if len(free) < 3:
            raise InputError("the messages hold most of Unicode's noncharacters; remove those")
        opens, closes, spells = free[:3]
        present = [re.escape(text) for text in self._added_texts if text.strip() and text in everything]
        expected = 0
        for number, message in enumerate(messages):
            if (role := message["role"]) not in _ROLES:
                raise InputError(f"message {number + 1} has the role {role[:40]!r}; use {', '.join(_ROLES)}")
            if present:
                spelling = f"(?={'|'.join(present)})"
                message.update({name: re.sub(spelling, spells, text) for name, text in message.items()})
            if role == "assistant" and number >= learn_from:
                # The marks go inside the white space, which many templates trim.
                content = message["content"]
                start = len(content) - len(content.lstrip())
                end = max(start, len(content.rstrip()))
                message["content"] = f"{content[:start]}{opens}{content[start:end]}{closes}{content[end:]}"
                expected += 1
        if not expected:
            raise InputError("no message is the assistant's, so there is nothing to learn; add its answer")
        places: dict[str, list[int]] = {opens: [], closes: [], spells: []}
        marks, text = re.compile(f"[{opens}{closes}{spells}]"), self._render(messages)
        for earlier, found in enumerate(marks.finditer(text)):
            places[found[0]].append(found.start() - earlier)
        if not len(places[opens]) == len(places[closes]) == expected:
            raise InputError(
                "the model's chat template does not print each answer whole and once; "
                "leave out what it rewrites, such as <think>"
            )
        return marks.sub("", text), list(zip(places[opens], places[closes], strict=True)), places[spells]

    def _plain(self, text: str, pair: str | None = None, *, add_special_tokens: bool) -> Any:
        self._require_short(len(text) + len(pair or ""))
        self._tokenizer.encode_special_tokens = True
        return self._encoding(text, add_special_tokens, pair)

    def _with_end(self, tokens: list[int]) -> list[int]:
        end = self._tokenizer.token_to_id(self._parts.named_tokens.get("eos_token", ""))
        return tokens if end is None or tokens[-1:] == [end] else [*tokens, end]
