"""Turns an answer's tokens into the text that its user is shown."""

from collections.abc import Collection, Iterable, Sequence

from grt.language.tokeniser import Tokeniser

_MAX_CHARACTER_TOKENS = 4  # Each may be one byte.


class AnswerText:
    """The text ends before the first stop string that is completed, however the tokens are grouped.

    `follows` is the prompt, if the text is to continue it. Some tokenisers drop a text's first space.
    """

    def __init__(
        self,
        tokeniser: Tokeniser,
        end_tokens: Collection[int],
        stops: Sequence[str],
        follows: Sequence[int] = (),
    ) -> None:
        self.tokens = 0  # up to the one that completes a stop string, or with the end token
        self.stopped = False  # by a stop string
        self._decoder = tokeniser.decoder()
        self._end_tokens = end_tokens
        self._stops = stops
        self._longest_stop = max(map(len, stops), default=0)
        self._held = ""
        for token in _last_character(tokeniser, follows):
            self._decoder.add(token)
        self._decoder.finish()

    def add(self, tokens: Iterable[int]) -> str:
        """Returns the further text that can be no part of a stop string."""
        for token in tokens:
            if self.stopped:
                break
            self.tokens += 1
            if token not in self._end_tokens:
                self._extend(self._decoder.add(token))
        return self._take(len(self._held) if self.stopped else self._possible_stop())

    def finish(self) -> str:
        """Returns the rest of the text, once the answer has ended."""
        if not self.stopped:
            self._extend(self._decoder.finish())
        return self._take(len(self._held))

    def _extend(self, piece: str) -> None:
        self._held += piece
        found = [(start + len(stop), start) for stop in self._stops if (start := self._held.find(stop)) >= 0]
        if found:
            _, start = min(found)
            self._held, self.stopped = self._held[:start], True

    def _possible_stop(self) -> int:
        """Returns the first position from which later text could make the held text a stop string."""
        held = self._held
        for start in range(max(len(held) - self._longest_stop + 1, 0), len(held)):
            if any(stop.startswith(held[start:]) for stop in self._stops):
                return start
        return len(held)

    def _take(self, length: int) -> str:
        shown, self._held = self._held[:length], self._held[length:]
        return shown


def _last_character(tokeniser: Tokeniser, tokens: Sequence[int]) -> Sequence[int]:
    """Returns the fewest last tokens that are whole text. Part of a character would spoil the next bytes."""
    for count in range(1, _MAX_CHARACTER_TOKENS + 1):
        text = "".join(tokeniser.decode(tokens[-count:]))
        if text and "\ufffd" not in text:
            return tokens[-count:]
    return ()
