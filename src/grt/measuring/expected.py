"""Works out the measurements of a TEE and a recorder, from wheels and a Python installation."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from gpustack.toolchain import ToolchainError
from grt import engine_build
from grt.errors import InputError, as_user_errors
from grt.files import read_file
from grt.measuring import grt_wheel, installation
from grt.measuring.wheels import Wheel, open_wheel
from grt_trust.boot.measured_files import LIBRARIES
from grt_trust.boot.measurement import PACKAGES, RELEASE_FILE, CodeHashes, Part, Party, combine, measure
from simgpu.engine.config import EngineConfig

MAX_LIBRARY_SIZE = 64 << 20

_HERE = "this installation"
_MEASURED_PROJECTS = {"grt", *LIBRARIES["device"], *LIBRARIES["recorder"]}


class Expected(NamedTuple):
    """What a recorder, or a TEE with one engine, will attest."""

    engine: str  # It is empty for a recorder.
    code: CodeHashes
    origins: Mapping[str, str]  # where each part was taken from, by its name

    @property
    def title(self) -> str:
        if self.engine == "cpu":
            return f"the TEE with the cpu engine ({self.origins['engine']})"
        return f"the TEE with the {self.engine} engine" if self.engine else "the recorder"

    def differences(self, parts: Sequence[Part]) -> list[str]:
        """Returns a phrase for each part that is not as in `parts`."""
        ours, theirs = ({part.name: part for part in each} for each in (self.code.proved_parts, parts))
        return [
            f"{name} ({_describe(theirs.get(name))} there, {_describe(ours.get(name))} expected)"
            for name in ours | theirs
            if ours.get(name) != theirs.get(name)
        ]


def work_out(
    paths: Sequence[Path], python: str | None, libraries: Sequence[Path], instruction_sets: Sequence[str]
) -> tuple[list[Expected], list[str]]:
    """Returns the measurements of the wheels or of the installed grt, and notes on what was left out.

    What no wheel holds comes from `python`, or else from this installation. The cpu engine is each of the
    `libraries`, and a build for each of the `instruction_sets`, or by default a build for this processor.
    """
    if unknown := [name for name in instruction_sets if name not in engine_build.TARGETS]:
        choices = ", ".join(engine_build.TARGETS)
        raise InputError(f"there is no instruction set {unknown[0]!a}; choose from {choices}")
    results: list[Expected] = []
    notes: list[str] = []
    with ExitStack() as stack, as_user_errors():
        wheels = _by_project([stack.enter_context(open_wheel(path)) for path in paths], notes)
        grt = wheels.pop("grt", None)
        if grt:
            grt_wheel.require_same_scheme(grt)
        origins = {project: wheel.path.name for project, wheel in wheels.items()}
        origins |= dict.fromkeys(("boot", "grt", "engine"), grt.path.name if grt else _HERE)
        installed = installation.ask(python or sys.executable, *PACKAGES)
        given = {name: wheel.library_part(installed.extension_suffix) for name, wheel in wheels.items()}
        for party, parts in installed.parts.items():
            runtime = {part.name: part for part in parts}
            runtime |= {name: given[name] for name in LIBRARIES[party] if name in given}
            missing = ", ".join(name for name in LIBRARIES[party] if name not in runtime)
            if missing and (grt or python):
                lack = f"{python or _HERE} lacks {missing}; give their wheels too"
                if party == "device":
                    raise InputError(lack)
                notes.append(f"the recorder is left out, since {lack}")
                continue
            found = dict.fromkeys(runtime, python or _HERE) | origins
            builds = (
                _engines(grt, libraries, instruction_sets, notes) if party == "device" else [("", b"", "")]
            )
            for engine, library, origin in builds:
                code = _measure(party, grt, library, list(runtime.values()))
                results.append(Expected(engine, code, found | ({"engine": origin} if origin else {})))
    return results, notes


def _by_project(wheels: Sequence[Wheel], notes: list[str]) -> dict[str, Wheel]:
    """Returns the wheels that are measured, by their projects' names."""
    measured: dict[str, Wheel] = {}
    for wheel in wheels:
        if wheel.project in _MEASURED_PROJECTS and measured.setdefault(wheel.project, wheel) is not wheel:
            raise InputError(
                f"there are two wheels of {wheel.project}; give the one that the device installs"
            )
    if wheels and "grt" not in measured:
        raise InputError(
            "none of these wheels is grt's; give that too, or no wheel to measure the installed grt"
        )
    if others := sorted({wheel.project for wheel in wheels} - _MEASURED_PROJECTS):
        notes.append(f"these wheels are no part of a measurement: {', '.join(others)}")
    return measured


def _engines(
    grt: Wheel | None, libraries: Sequence[Path], instruction_sets: Sequence[str], notes: list[str]
) -> Iterator[tuple[str, bytes, str]]:
    """Yields each engine's name, the code that it adds, and that code's origin unless it is grt itself."""
    for path in libraries:
        library = read_file(path, MAX_LIBRARY_SIZE, "engine's library")
        if not library.startswith(b"\x7fELF"):
            raise InputError(f"{str(path)!a} is not a shared library; take the .so from the device's cache")
        yield "cpu", library, path.name
    for target in instruction_sets or ([] if libraries else [engine_build.own_target()]):
        try:
            sources = grt_wheel.kernel_sources(grt) if grt else engine_build.kernel_sources()
            built = engine_build.compile_kernels(sources, engine_build.TARGETS[target])
        except ToolchainError as error:
            reason = f"the cpu engine cannot be built for {target}: {error}; give it with --engine-library"
            if instruction_sets:
                raise InputError(reason) from None
            notes.append(reason)
        else:
            yield "cpu", built.read_bytes(), f"built here for {target}"
    for config in (EngineConfig("numpy"), EngineConfig("cuda")):
        yield config.name, config.code(), ""


def _measure(party: Party, grt: Wheel | None, library: bytes, runtime: list[Part]) -> CodeHashes:
    if grt is None:
        return measure(party, library, runtime)
    return combine(party, grt.source_digests(PACKAGES[party]), grt.read(RELEASE_FILE), library, runtime)


def _describe(part: Part | None) -> str:
    return f"{part.version} {part.digest[:12]}".lstrip() if part else "none"
