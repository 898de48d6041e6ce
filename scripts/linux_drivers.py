"""Runs `grt instrument` on drivers of a Linux tree, and prints their figures for docs/performance.md.

The tree must be configured for arm64, as by `make ARCH=arm64 CROSS_COMPILE=aarch64-linux-gnu- defconfig`.
The script builds the drivers in it. It then compiles each rewritten file with the kernel's own command, in
which it changes only the paths of the source and the outputs.
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

# The files of a GPU's folder are one driver. In hw_random, each file is one.
GPU_DRIVERS = ("drivers/gpu/drm/lima", "drivers/gpu/drm/etnaviv", "drivers/gpu/drm/v3d")
SINGLE_FILE_DRIVERS = ("drivers/char/hw_random",)
COLUMNS = ("Files", "Rewritten", "Compiled", "Loops that read a register", "Offloaded")


def build(tree: Path, folders: list[str], cross_compile: str, database: Path) -> dict[Path, dict[str, str]]:
    """Builds the folders, writes their compilation database, and returns its entries by source file."""
    targets = [f"{folder}/" for folder in folders]
    subprocess.run(
        ["make", "-s", "ARCH=arm64", f"CROSS_COMPILE={cross_compile}", *targets], cwd=tree, check=True
    )
    generator = [sys.executable, "scripts/clang-tools/gen_compile_commands.py"]
    subprocess.run([*generator, "-o", str(database), *folders], cwd=tree, check=True)
    entries = json.loads(database.read_text())
    return {Path(entry["file"]): entry for entry in entries if not entry["file"].endswith(".mod.c")}


def compiles(entry: dict[str, str], rewritten: Path) -> bool:
    *words, output_flag, _, _ = shlex.split(entry["command"])
    words = [f"-Wp,-MMD,{rewritten}.d" if word.startswith("-Wp,-MMD,") else word for word in words]
    command = [*words, output_flag, f"{rewritten}.o", str(rewritten)]
    return subprocess.run(command, cwd=entry["directory"]).returncode == 0


def measure(driver: dict[Path, dict[str, str]], database: Path) -> tuple[Counter[str], list[dict[str, Any]]]:
    """Returns a driver's figures by column, and the verdicts on its loops."""
    with tempfile.TemporaryDirectory() as output:
        command = [sys.executable, "-m", "grt", "instrument", "--json", "--compile-commands", str(database)]
        done = subprocess.run([*command, "-o", output, *map(str, driver)], stdout=subprocess.PIPE, text=True)
        if done.returncode:
            return Counter(Files=len(driver)), []
        loops = json.loads(done.stdout)["polling_loops"]
        compiled = sum(compiles(entry, Path(output, file.name)) for file, entry in driver.items())
    figures = (len(driver), len(driver), compiled, len(loops), sum(loop["offloaded"] for loop in loops))
    return Counter(dict(zip(COLUMNS, figures, strict=True))), loops


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tree", type=Path, help="a configured Linux tree")
    parser.add_argument("--cross-compile", default="aarch64-linux-gnu-", metavar="PREFIX")
    parser.add_argument("--loops", action="store_true", help="also print the verdict on each loop")
    options = parser.parse_args()
    tree = options.tree.resolve()
    if not (tree / ".config").is_file():
        parser.error(f"{tree} is not a configured Linux tree; run `make defconfig` in it, for arm64")

    rows: dict[str, Counter[str]] = {folder: Counter() for folder in (*GPU_DRIVERS, *SINGLE_FILE_DRIVERS)}
    with tempfile.TemporaryDirectory() as scratch:
        database = Path(scratch, "compile_commands.json")
        try:
            entries = build(tree, list(rows), options.cross_compile, database)
        except (OSError, subprocess.CalledProcessError) as error:
            parser.error(f"the drivers do not build: {error}")
        for folder, row in rows.items():
            files = {file: entries[file] for file in sorted(entries) if file.parent == tree / folder}
            drivers = [files] if folder in GPU_DRIVERS else [{file: entry} for file, entry in files.items()]
            for driver in drivers:
                figures, loops = measure(driver, database)
                row.update(figures)
                for loop in loops if options.loops else ():
                    callback = f" with {loop['callback']}" if "callback" in loop else ""
                    verdict = loop["reason"] or "offloaded"
                    print(
                        f"{loop['file']}:{loop['line']}: {loop['function']}{callback}: {verdict}", flush=True
                    )

    print(f"| Folder | {' | '.join(COLUMNS)} |\n{'|---' * (1 + len(COLUMNS))}|")
    for folder, row in rows.items():
        print(f"| `{folder}` | {' | '.join(str(row[column]) for column in COLUMNS)} |")
    return int(any(row["Compiled"] < row["Files"] for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
