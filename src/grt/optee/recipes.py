"""Builds each part of the machine in an empty folder, and leaves the results in that folder's `out`."""

import lzma
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from grt.optee import layout
from grt.optee.debian import Archive
from grt.optee.tools import CROSS_PREFIX, QEMU, qemu_version, run_tool

_PACKAGES = Path(__file__).parents[2]
OWN_SOURCES = Path(__file__).parent / "c"
PSEUDO_TA_SOURCES = _PACKAGES / "client_tee" / "optee"
REPLAYER_SOURCES = _PACKAGES / "replayer" / "c"

_FIP_OFFSET = 256 << 10  # where TF-A's first stage looks for the others in the flash
_TF_A_OPTIONS = (
    *("PLAT=qemu", "SPD=opteed", "BL32_RAM_LOCATION=tdram", "QEMU_USE_GIC_DRIVER=QEMU_GICV3"),
    *("ARM_LINUX_KERNEL_AS_BL33=1", f"PRELOADED_BL33_BASE={layout.KERNEL_BASE:#x}", "LOG_LEVEL=10"),
)
_OPTEE_OPTIONS = (
    *("PLATFORM=vexpress-qemu_armv8a", "CFG_ARM64_core=y", "CFG_USER_TA_TARGETS=ta_arm64", "CFG_ARM_GICV3=y"),
    *(
        "CFG_LPAE_ADDR_SPACE_BITS=36",
        "CFG_CRYPTO_WITH_CE=y",
        "CFG_STACK_THREAD_EXTRA=16384",
        "CFG_CC_OPT_LEVEL=2",
    ),
    *("CFG_TEE_CORE_LOG_LEVEL=1", "CFG_TEE_CORE_DEBUG=n", "CFG_DEBUG_INFO=n", "CFG_CORE_ASLR=n"),
    "CPPFLAGS=-DMAX_XLAT_TABLES=32",  # Each GiB of the GPU's memory takes a page table.
    # With no way to load another TA, Linux cannot run code of its own in the secure world.
    *("CFG_WITH_USER_TA=n", "CFG_REE_FS=n", "CFG_REE_FS_TA=n", "CFG_SECSTOR_TA=n", "CFG_SYSTEM_PTA=n"),
    *("CFG_ENABLE_EMBEDDED_TESTS=n", "CFG_NOTIF_TEST_WD=n", "CFG_CORE_ASYNC_NOTIF=n"),
)
_KERNEL_ARGUMENTS = (
    *("console=ttyAMA0", "quiet", "cryptomgr.notests", "panic=-1"),
    "iomem=relaxed",  # Root may try any address, so that only the hardware stops it.
    # The machine stands still between requests, which Linux's watchdogs would take for a stall.
    *("nowatchdog", "rcupdate.rcu_cpu_stall_suppress=1"),
)


class Workshop(NamedTuple):
    """Where a recipe works, where its sources come from, and how it reports its progress."""

    folder: Path
    archive: Archive
    stage: Callable[[str], None]

    @property
    def out(self) -> Path:
        return self.folder / "out"

    def unpack(self, name: str) -> Path:
        self.stage(f"fetching {name}")
        return self.archive.unpack(name, self.folder / name)


def build_firmware(shop: Workshop) -> None:
    """Makes the secure flash's code: TF-A, and OP-TEE with the pseudo-TA."""
    tf_a, optee, sodium, zstd = map(shop.unpack, ("tf-a", "optee", "libsodium", "zstd"))
    shop.stage("building TF-A")
    _make(tf_a, f"CROSS_COMPILE={CROSS_PREFIX}", *_TF_A_OPTIONS, "bl1", "bl2", "bl31", "fiptool")

    shop.stage("building OP-TEE with the replayer")
    pseudo_ta = optee / "core/pta/grt"
    shutil.copytree(PSEUDO_TA_SOURCES, pseudo_ta)
    shutil.copytree(REPLAYER_SOURCES, pseudo_ta / "replayer")
    shutil.copytree(sodium / "src/libsodium", pseudo_ta / "sodium")
    shutil.copytree(zstd / "lib", pseudo_ta / "zstd")
    with (optee / "core/pta/sub.mk").open("a") as makefile:
        makefile.write("\nsubdirs-y += grt\n")
    header, core = "out/core/tee-header_v2.bin", "out/core/tee-pager_v2.bin"
    _make(optee, "O=out", f"CROSS_COMPILE64={CROSS_PREFIX}", *_OPTEE_OPTIONS, header, core)

    stages = tf_a / "build/qemu/release"
    images = ["--tb-fw", stages / "bl2.bin", "--soc-fw", stages / "bl31.bin"]
    images += ["--tos-fw", optee / header, "--tos-fw-extra1", optee / core]
    run_tool([tf_a / "tools/fiptool/fiptool", "create", *map(str, images), "fip.bin"], shop.folder)
    first_stage = (stages / "bl1.bin").read_bytes().ljust(_FIP_OFFSET, b"\0")
    (shop.out / "flash.bin").write_bytes(first_stage + (shop.folder / "fip.bin").read_bytes())


def build_device(shop: Workshop) -> None:
    """Makes the library that adds the GPU to the system's QEMU. It needs that very version's headers."""
    shop.stage("fetching QEMU's headers")
    qemu = shop.folder / "qemu"
    shop.archive.unpack_qemu(qemu_version(), qemu)
    shop.stage("building the GPU's device for QEMU")
    generated = qemu / "generated"
    generated.mkdir()
    options = ["--target-list=aarch64-softmmu", "--without-default-features", "--enable-fdt=system"]
    options += [
        "--disable-docs",
        "--disable-tools",
        "--disable-install-blobs",
        "--with-git-submodules=ignore",
    ]
    run_tool(["../configure", *options], generated)
    run_tool(["ninja", "config-poison.h", "qapi/qapi-builtin-types.h"], generated)
    flags = ["-O2", "-fPIC", "-shared", "-D_GNU_SOURCE", f"-I{qemu}/include", f"-I{generated}"]
    flags += [f"-I{PSEUDO_TA_SOURCES}", *run_tool(["pkg-config", "--cflags", "glib-2.0"], generated).split()]
    run_tool(["gcc", *flags, OWN_SOURCES / "qemu_device.c", "-o", "device.so"], shop.out)


def build_guest(shop: Workshop) -> None:
    """Makes the normal world: Debian's kernel, a root file system with the relay, and the device tree."""
    client = shop.unpack("optee-client") / "libteec"
    shop.stage("fetching Linux")
    unpacked, root = shop.folder / "packages", shop.folder / "root"
    for package in shop.archive.guest_packages():
        run_tool(["dpkg-deb", "--extract", package, unpacked], shop.folder)
    shop.stage("building the guest")
    shutil.copyfile(next(unpacked.glob("boot/vmlinuz*")), shop.out / "kernel")
    for name in ("bin", "dev", "proc"):
        (root / name).mkdir(parents=True)
    for module in ("tee.ko", "optee.ko"):
        (root / module).write_bytes(lzma.decompress(next(unpacked.rglob(f"{module}.xz")).read_bytes()))
    shutil.copy(next(unpacked.rglob("bin/busybox")), root / "bin")
    shutil.copyfile(OWN_SOURCES / "init.sh", root / "init")
    (root / "init").chmod(0o755)

    # The client library is kept, so that users can build other programs for the guest.
    shutil.copytree(client / "include", shop.out / "include")
    flags = [
        "-O2",
        "-c",
        '-DBINARY_PREFIX="TEEC"',
        "-D_GNU_SOURCE",
        "-Iinclude",
        "-Isrc",
        "-include",
        "stdint.h",
    ]
    run_tool([f"{CROSS_PREFIX}gcc", *flags, "src/tee_client_api.c", "src/teec_trace.c"], client)
    run_tool([f"{CROSS_PREFIX}ar", "rcs", shop.out / "libteec.a", "tee_client_api.o", "teec_trace.o"], client)
    compile_for_guest(shop.out, OWN_SOURCES / "relay.c", root / "bin/relay")
    names = "\n".join(str(path.relative_to(root)) for path in sorted(root.rglob("*")))
    run_tool(["cpio", "-o", "-H", "newc", "-R", "0:0", "-O", shop.out / "root.cpio"], root, stdin=names)
    _write_device_tree(shop.out)


def compile_for_guest(guest: Path, source: Path, program: Path) -> None:
    """Builds a static program that can call the pseudo-TA. `guest` holds what `build_guest` has made."""
    headers = [f"-I{folder}" for folder in (guest / "include", PSEUDO_TA_SOURCES, REPLAYER_SOURCES)]
    flags = ["-O2", "-Wall", "-static", "-s", "-pthread", *headers]
    run_tool([f"{CROSS_PREFIX}gcc", *flags, source, guest / "libteec.a", "-o", program], guest)


def _write_device_tree(folder: Path) -> None:
    # With firmware in the flash, QEMU describes the machine as that firmware expects it.
    run_tool([QEMU, *layout.MACHINE, "-machine", "dumpdtb=padded.dtb", "-bios", "root.cpio"], folder)
    run_tool(["dtc", "-q", "-I", "dtb", "-O", "dtb", "padded.dtb", "-o", "board.dtb"], folder)
    (folder / "padded.dtb").unlink()
    end = layout.ROOT_BASE + (folder / "root.cpio").stat().st_size
    for kind, name, value in (
        ("-ts", "bootargs", " ".join(_KERNEL_ARGUMENTS)),
        ("-tx", "linux,initrd-start", f"{layout.ROOT_BASE:x}"),
        ("-tx", "linux,initrd-end", f"{end:x}"),
    ):
        run_tool(["fdtput", kind, "board.dtb", "/chosen", name, value], folder)


def _make(folder: Path, *arguments: str) -> None:
    run_tool(["make", f"-j{len(os.sched_getaffinity(0))}", *arguments], folder)
