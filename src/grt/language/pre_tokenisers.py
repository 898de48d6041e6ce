"""The ways in which byte-level tokenisers split text into words, by the names that GGUF files give them.

A GGUF file holds only the name. Each entry restates the tokenizer.json of the models that have that name.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class PreTokeniser:
    """What a byte-level tokeniser does to text before it merges bytes."""

    patterns: tuple[str, ...]  # Each splits the pieces that the one before it left.
    composes: bool = False  # whether the text is first brought to Unicode's form NFC
    keeps_known_words: bool = False  # whether a word that is a token bypasses the merges
    adds_bos: bool = False  # for a file that has no add_bos_token


_CONTRACTION = r"'s|'t|'re|'ve|'m|'ll|'d"
_SPACES = r"\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"


def _gpt4_pattern(number: str) -> str:
    symbols = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
    return "|".join((f"(?i:{_CONTRACTION})", _LEAD + r"\p{L}+", number, symbols, r"\s*[\r\n]+", _SPACES))


def _cased_pattern(number: str, suffix: str = "") -> str:
    """Returns a pattern that also starts a word at a capital letter after a small one."""
    words = (f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}", f"{_LEAD}{_UPPER}+{_LOWER}*{suffix}")
    return "|".join((*words, number, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", r"\s*[\r\n]+", _SPACES))


_GPT2_PATTERN = "|".join((_CONTRACTION, r" ?\p{L}+", r" ?\p{N}+", r" ?[^\s\p{L}\p{N}]+", _SPACES))
_GPT4 = PreTokeniser((_gpt4_pattern(_THREE_DIGITS),))

_NAMES = {
    PreTokeniser((_GPT2_PATTERN,)): ("gpt-2", "phi-2"),
    PreTokeniser((_GPT2_PATTERN,), composes=True): ("mpt", "olmo"),
    PreTokeniser((_DIGIT, _GPT2_PATTERN)): ("smollm", "starcoder", "refact", "codeshell"),
    PreTokeniser((_DIGIT, _GPT2_PATTERN), composes=True): ("command-r",),
    _GPT4: ("dbrx", "smaug-bpe"),
    replace(_GPT4, keeps_known_words=True, adds_bos=True): ("llama-bpe", "llama3", "llama-v3"),
    PreTokeniser((_gpt4_pattern(_DIGIT),), composes=True): ("qwen2", "deepseek-r1-qwen"),
    PreTokeniser((_cased_pattern(_DIGIT),), keeps_known_words=True, adds_bos=True): ("tekken", "pixtral"),
    PreTokeniser((_cased_pattern(_THREE_DIGITS, f"(?i:{_CONTRACTION})?"),)): ("gpt-4o",),
    PreTokeniser((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)): (
        "deepseek-coder",
    ),
}
PRE_TOKENISERS = {name: pre_tokeniser for pre_tokeniser, names in _NAMES.items() for name in names}
