"""Lets an option take several words, as in `--history a b`, which Click's options cannot."""

import re
from typing import Any

from typer.core import TyperCommand


class VariadicCommand(TyperCommand):
    """A command whose options with a metavar like `FILE...` each take all the words up to the next option."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        variadic = {
            flag
            for parameter in self.params
            if parameter.param_type_name == "option"
            and re.fullmatch(r"[A-Z]+\.\.\.", parameter.metavar or "")
            for flag in parameter.opts
        }
        return super().parse_args(ctx, _repeat_flags(args, variadic))


def _repeat_flags(words: list[str], variadic: set[str]) -> list[str]:
    """Turns `--flag a b` into `--flag a --flag b`, for the flags in `variadic`."""
    result: list[str] = []
    flag = ""
    for index, word in enumerate(words):
        if word == "--":
            return result + words[index:]
        if word.startswith("-"):
            flag = word.partition("=")[0]
        elif flag in variadic and result[-1] != flag:
            result.append(flag)
        result.append(word)
    return result
