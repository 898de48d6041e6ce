"""The table of the GPU drivers that a recorder can offer: the rows of `DRIVERS`, and the operator's plug-ins.

A driver's source is either part of grt, or comes from outside it: from the Linux tree that the operator
names in the `kernel_source` setting, or from a plug-in's folder. Outside source is hashed into the recorder's
measurement, so a device knows exactly which driver made a recording. `cloud_recorder.drivers` builds what
this table lists.
"""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

from cloud_recorder.plugins.source import PluginSource
from gpushim.messages import DEFAULT_DRIVER
from gpustack.driver.sources import device_trees, driver_files
from gpustack.kernel.machine import DeviceTree
from gpustack.panfrost import sources as panfrost
from gpustack.toolchain import ToolchainError, preprocess


class DriverSource(Protocol):
    """The C source of one driver."""

    @property
    def digest(self) -> bytes:
        """The hash of the files that come from outside grt. It is empty if there are none."""

    @property
    def device_trees(self) -> Mapping[str, DeviceTree]:
        """The GPU's device-tree node for each SKU that the driver supports, by the SKU's name."""

    @property
    def names_file(self) -> tuple[str, bytes] | None:
        """The name and the contents of the rewriter's names file, if Linux's names are not enough."""

    def units(self) -> Mapping[str, str]:
        """Returns each preprocessed translation unit, by file name. Raises ToolchainError."""

    def refusal(self, cause: ToolchainError) -> ToolchainError:
        """Returns the error to show the operator when the build has failed with `cause`."""


class DriverSpec(NamedTuple):
    """One row of the table."""

    name: str  # what `--driver` selects
    # Takes the operator's Linux tree, if any. Returns None if the driver needs a tree and there is none.
    find_source: Callable[[Path | None], DriverSource | None]
    needs: str = ""  # the outside source, in words that follow "a"
    advice: str = ""  # for a user who asks for the driver where it is not offered


class _BundledSource:
    """The source of grt's own driver, which is measured with the rest of grt."""

    digest = b""
    device_trees = device_trees()
    names_file = None

    def units(self) -> dict[str, str]:
        return {path.name: preprocess(path) for path in driver_files()}

    def refusal(self, cause: ToolchainError) -> ToolchainError:
        return cause


DRIVERS = (
    DriverSpec(DEFAULT_DRIVER, lambda _tree: _BundledSource()),
    DriverSpec(
        "panfrost",
        lambda tree: panfrost.PanfrostSource.read(tree) if tree else None,
        needs=f"Linux {panfrost.VERSION} tree",
        advice="start it with --kernel-source DIR, or for a local one set GRT_SERVE_KERNEL_SOURCE",
    ),
)


def find_sources(tree: Path | None, plugins: Iterable[Path] = ()) -> dict[str, DriverSource]:
    """Returns the source of each driver that can be offered with this Linux tree and these plug-ins.

    The order of the plug-ins plays no part, so it does not change the measurement. Raises ToolchainError.
    """
    found = {spec.name: spec.find_source(tree) for spec in DRIVERS}
    for plugin in sorted(map(PluginSource.read, plugins), key=lambda plugin: plugin.manifest.name):
        name = plugin.manifest.name
        if name in found:
            other = found[name]
            holder = f"the plug-in {str(other.folder)!a}" if isinstance(other, PluginSource) else "grt itself"
            raise ToolchainError(
                f"the plug-in {str(plugin.folder)!a} calls its driver {name!r}, which is taken by {holder}; "
                "change its `name`, or leave it out"
            )
        found[name] = plugin
    return {name: source for name, source in found.items() if source is not None}


def outside_digest(sources: Iterable[DriverSource]) -> bytes:
    """Returns what these drivers add to the recorder's measurement."""
    return b"".join(source.digest for source in sources)


def explain_missing(name: str, offered: Iterable[str]) -> str:
    """Says how to get a driver that is not among those which a recorder offers."""
    for spec in DRIVERS:
        if spec.name == name and spec.advice:
            return f"the recorder has no driver {name!r} until it is given a {spec.needs}; {spec.advice}"
    return (
        f"the recorder has no driver {name[:40]!r}; it offers {', '.join(offered)}; for a plug-in, start it "
        "with --driver-plugin DIR, or for a local one set GRT_SERVE_DRIVER_PLUGIN"
    )


def describe_kernel_source() -> str:
    """Returns the help text of the `kernel_source` setting."""
    return ". ".join(
        f"A {spec.needs}, whose {spec.name} is offered as a driver" for spec in DRIVERS if spec.needs
    )
