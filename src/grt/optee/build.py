"""Builds the platform into the user's cache folder, and finds it there.

Each part's folder is named by a hash of what went into it, so an upgrade rebuilds only what has changed.
"""

import hashlib
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from gpustack.build_folders import cache_folder, exclusive_folder, remove_abandoned, scratch_folder
from grt.errors import InputError
from grt.optee import recipes
from grt.optee.debian import TARBALLS, Archive
from grt.optee.recipes import OWN_SOURCES, PSEUDO_TA_SOURCES, REPLAYER_SOURCES, Workshop
from grt.optee.tools import QEMU, qemu_version, require_packages

_TURN_SECONDS = 3600


class Machine(NamedTuple):
    """The folders of the built parts."""

    firmware: Path
    device: Path
    guest: Path


_RECIPES = (recipes.build_firmware, recipes.build_device, recipes.build_guest)  # in the order of `Machine`


def find() -> Machine:
    """Returns the built machine. Raises InputError if it is missing or out of date."""
    if shutil.which(QEMU) and all(map(Path.is_dir, machine := _folders())):
        return machine
    raise InputError(
        "the platform optee is not built for this grt and this QEMU; run `grt platform build optee`, "
        "which takes a few minutes"
    )


def build(own_sources: Mapping[str, Path], stage: Callable[[str], None]) -> tuple[Machine, list[str]]:
    """Builds the parts that are missing, and returns the machine and their names.

    `own_sources` replace Debian's, by their names in `TARBALLS`. The parts that use them are built anew.
    """
    for name, path in own_sources.items():
        if name not in TARBALLS:
            raise InputError(f"there is no source {name!r}; choose among {', '.join(TARBALLS)}")
        if not path.exists():
            raise InputError(f"{path} does not exist; give a tarball or a folder with {name}'s source")
    require_packages()
    outdated = {"guest" if name == "optee-client" else "firmware" for name in own_sources}
    machine = _folders()
    built = []
    try:
        stage("waiting for another build of the platform")
        remove_abandoned(cache_folder())
        with (
            exclusive_folder(cache_folder() / "grt-turn-optee", _TURN_SECONDS),
            scratch_folder("grt-optee-") as work,
        ):
            sources = {name: path.absolute() for name, path in own_sources.items()}
            archive = Archive(work, machine.guest.with_name("downloads"), sources)
            for name, folder, recipe in zip(Machine._fields, machine, _RECIPES, strict=True):
                if name in outdated or not folder.is_dir():
                    shop = Workshop(work / name, archive, stage)
                    shop.out.mkdir(parents=True)
                    recipe(shop)
                    _install(shop.out, folder)
                    shutil.rmtree(shop.folder)
                    built.append(name)
    except OSError as error:
        raise InputError(
            f"cannot build the platform in {cache_folder()}: {error}; it needs 2 GB there, and whole sources"
        ) from None
    return machine, built


def _install(made: Path, folder: Path) -> None:
    """Moves a part into the cache, where it appears whole or not at all."""
    folder.parent.mkdir(exist_ok=True)
    if folder.exists():
        folder.rename(made.with_name("replaced"))
    made.rename(folder)


def _folders() -> Machine:
    here = Path(__file__).parent
    common = [here / "recipes.py", here / "layout.py", *PSEUDO_TA_SOURCES.glob("[a-z]*.h")]
    secure = [*PSEUDO_TA_SOURCES.glob("[a-z]*.[cm]*"), *REPLAYER_SOURCES.glob("[a-z]*.[ch]")]
    qemu, tarballs = qemu_version(), repr(TARBALLS)
    return Machine(
        _folder("firmware", tarballs, [*common, *secure]),
        _folder("device", qemu, [*common, OWN_SOURCES / "qemu_device.c"]),
        _folder("guest", tarballs + qemu, [*common, OWN_SOURCES / "relay.c", OWN_SOURCES / "init.sh"]),
    )


def _folder(name: str, versions: str, files: Iterable[Path]) -> Path:
    digest = hashlib.sha256(versions.encode())
    for path in sorted(files):
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return cache_folder() / "optee" / f"{name}-{digest.hexdigest()[:16]}"
