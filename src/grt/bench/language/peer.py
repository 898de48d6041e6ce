"""Runs llama.cpp's own programs, which are the benchmark's baseline and its oracle for perplexity."""

import json
import re
import shutil
import subprocess
from pathlib import Path

from grt import engine_build
from grt.errors import InputError

_PROGRAMS = ("llama-bench", "llama-perplexity", "llama-quantize")


class LlamaCpp:
    """A build of llama.cpp, which runs on as many threads as grt's cpu engine."""

    def __init__(self, programs: dict[str, str]) -> None:
        self._programs = programs

    @classmethod
    def find(cls, folder: Path | None) -> "LlamaCpp | None":
        """Finds the programs in `folder`. Without one it searches $PATH, and may return None."""
        found = {name: path for name in _PROGRAMS if (path := shutil.which(name, path=folder))}
        if missing := [name for name in _PROGRAMS if name not in found]:
            if folder:
                raise InputError(f"{folder} has no {missing[0]}; build that, and name llama.cpp's folder bin")
            return None
        return cls(found)

    def quantise(self, source: Path, target: Path, kind: str) -> None:
        self._run("llama-quantize", source, target, kind)

    def rates(self, model: Path, prompt: int, answer: int) -> tuple[float, float]:
        """Returns the tokens a second in reading a prompt of this length, and in answering after it."""

        def rate(*options: object) -> float:
            printed = self._run(
                "llama-bench", "-m", model, "-t", engine_build.threads(), "-r", 1, "-o", "json", *options
            )
            return float(json.loads(printed.stdout)[0]["avg_ts"])

        return rate("-p", prompt, "-n", 0), rate("-p", 0, "-n", answer, "-d", prompt)

    def perplexity(self, model: Path, text: Path, context: int, chunks: int) -> float:
        sizes = ("-c", context, "-b", context, "--chunks", chunks, "-t", engine_build.threads())
        printed = self._run("llama-perplexity", "-m", model, "-f", text, "--no-escape", *sizes)
        if not (found := re.search(r"PPL = ([\d.]+)", printed.stdout + printed.stderr)):
            raise InputError("llama-perplexity printed no final estimate; use a recent llama.cpp")
        return float(found[1])

    def _run(self, program: str, *words: object) -> subprocess.CompletedProcess[str]:
        command = [self._programs[program], *map(str, words)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            last_line = done.stderr.strip().rpartition("\n")[2]
            raise InputError(
                f"{program} failed with status {done.returncode} ({last_line}); check that build"
            )
        return done
