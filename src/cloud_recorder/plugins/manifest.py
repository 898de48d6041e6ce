"""Parses and checks `driver.toml`, in which a plug-in names its driver, its files and its device tree."""

import re
from pathlib import PurePosixPath
from typing import Any

import msgspec

from drivershim.versioned_toml import parse_table
from gpuspec.skus import SKUS
from gpustack.driver.sources import device_tree
from gpustack.kernel.machine import DeviceTree, Property

FILE_NAME = "driver.toml"
FORMAT = 1

_LONGEST_PROPERTY = 256  # as in the kernel's platform.c


class PluginManifest(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The keys of a manifest. Its paths are relative to the plug-in's folder."""

    name: str
    sources: list[str]
    device_tree: dict[str, Any]
    headers: list[str] | None = None  # None stands for every header in the folder
    include_dirs: list[str] = []
    defines: dict[str, int | str] = {}
    names: str | None = None
    drm: bool = False

    def device_trees(self) -> dict[str, DeviceTree]:
        """Returns the GPU's node for each SKU that the driver supports. Raises ValueError."""
        boards = {key: value for key, value in self.device_tree.items() if isinstance(value, dict)}
        common = {key: value for key, value in self.device_tree.items() if key not in boards}
        known = ", ".join(SKUS)
        if not boards:
            raise ValueError(f"it supports no SKU; add a table [device_tree.SKU] for any of {known}")
        trees: dict[str, DeviceTree] = {}
        for sku, own in boards.items():
            if sku not in SKUS:
                raise ValueError(f"its device tree names the unknown SKU {sku!a:.40}; choose from {known}")
            node = device_tree(SKUS[sku]) | common | own
            trees[sku] = {name: _property(name, value) for name, value in node.items() if value is not False}
        return trees


def parse_manifest(data: bytes) -> PluginManifest:
    """Returns a manifest that has passed every check that needs no other file. Raises ValueError."""
    table = parse_table("it", data, FORMAT)
    try:
        manifest = msgspec.convert(table, PluginManifest)
    except ValueError as error:
        cause = ascii(str(error))[1:-1]  # escaped for a terminal, and without the quotes
        raise ValueError(f"{cause:.200}; docs/drivers.md lists the keys") from None
    _check(manifest)
    return manifest


def _check(manifest: PluginManifest) -> None:
    # A device names files after the driver, with a hyphen between the parts.
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,31}", manifest.name):
        raise ValueError(
            f"the name {manifest.name[:40]!a} is not valid; "
            "use a lower-case letter, and then up to 31 more, digits or underscores"
        )
    if not manifest.sources:
        raise ValueError("`sources` is empty; list the driver's C files")
    names = [] if manifest.names is None else [manifest.names]
    for path in (*manifest.sources, *(manifest.headers or ()), *manifest.include_dirs, *names):
        if not (path and path.isprintable()) or path.startswith("/") or ".." in PurePosixPath(path).parts:
            raise ValueError(
                f"{path!a:.100} is not a path inside the plug-in's folder; copy or link it there"
            )
    for macro, value in manifest.defines.items():
        if not re.fullmatch(r"[A-Za-z_]\w*", macro, re.ASCII) or not str(value).isprintable():
            raise ValueError(f"the macro {macro!a:.60} is not valid; give a C name, and a value of one line")
    manifest.device_trees()


def _property(name: str, value: object) -> Property:
    """Returns a TOML value as a device-tree property. Raises ValueError."""
    if not re.fullmatch(r"[\w,.+?#-]{1,64}", name, re.ASCII):
        raise ValueError(
            f"{name!a:.80} is not a device-tree property's name; use letters, digits and ,._+?#-"
        )
    if value is True:
        return ()
    if isinstance(value, int) and 0 <= value < 1 << 32:
        return value
    texts: list[Any] = [*value] if isinstance(value, list | tuple) else [value]
    are_strings = all(isinstance(text, str) and text.isprintable() for text in texts)
    if are_strings and sum(len(text.encode()) + 1 for text in texts) <= _LONGEST_PROPERTY:
        return tuple(texts)
    raise ValueError(
        f"the device-tree property {name} cannot be {value!a:.60}; give true, false, "
        f"an unsigned 32-bit integer, or strings of up to {_LONGEST_PROPERTY} bytes in all"
    )
