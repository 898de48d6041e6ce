"""Fuzzes the replayer in C under the address and undefined-behaviour sanitizers, against the one in Python.

python scripts/fuzz_c_replayer.py [--seed N] [--seconds N] [--cases N] [--vectors] [--coverage FOLDER]

A case depends only on its number, and a run counts up from the seed. `--seed N --cases 1` repeats case N.
"""

import argparse
import faulthandler
import functools
import itertools
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.conformance import in_c

CASE_LIMIT_SECONDS = 300


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=0, help="the number of the first case")
    parser.add_argument("--seconds", type=float, default=60, help="stop after this long")
    parser.add_argument("--cases", type=int, help="stop after this many")
    parser.add_argument("--vectors", action="store_true", help="run the test vectors first")
    parser.add_argument("--coverage", type=Path, help="build in this folder for gcov, and print its report")
    parser.add_argument("--library", type=Path, help=argparse.SUPPRESS)
    return parser.parse_args()


def supervise(folder: Path, coverage: bool) -> int:
    """Builds the library, and fuzzes in a child, since the sanitizer must be loaded before Python starts."""
    library = in_c.build(folder, "-g", *in_c.SANITIZERS, *(["--coverage"] if coverage else []))
    runtime = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
    options = "detect_leaks=0:quarantine_size_mb=16:malloc_context_size=2"
    environment = os.environ | {"LD_PRELOAD": runtime, "ASAN_OPTIONS": options}
    status = subprocess.call([sys.executable, *sys.argv, "--library", library], env=environment)
    if status and (progress := folder / "case").exists():
        print(f"The last case was number {progress.read_text().strip()}.")
    if coverage:
        counts = [path for path in sorted(folder.glob("*.gcda")) if not path.stem.endswith("board")]
        subprocess.run(["gcov", "--branch-probabilities", "--branch-counts", *counts], cwd=folder, check=True)
    return status


def fuzz(options: argparse.Namespace) -> int:
    from support.conformance import cases, fuzzing, vectors

    library = in_c.Library(options.library)
    make_replayer = functools.partial(in_c.CReplayer, library)
    if options.vectors:
        for case in vectors.load().values():
            cases.check(case, make_replayer)
    statuses: Counter[str] = Counter()
    started, done, findings, minutes = time.monotonic(), 0, 0, 0
    with options.library.with_name("case").open("wb", buffering=0) as progress:
        for number in itertools.islice(itertools.count(options.seed), options.cases):
            os.pwrite(progress.fileno(), b"%20d" % number, 0)
            faulthandler.dump_traceback_later(CASE_LIMIT_SECONDS, exit=True)
            try:
                case = fuzzing.random_case(number)
                statuses.update(call["outcome"]["status"] for call in case["calls"])
                cases.check(case, make_replayer)
                if number % 4 == 0:
                    fuzzing.check_under_strain(case, library, number)
            except Exception:
                findings += 1
                print(f"Case {number} has failed:\n{traceback.format_exc(-3)}", flush=True)
            done += 1
            if (elapsed := time.monotonic() - started) > options.seconds or findings == 20:
                break
            if elapsed // 60 > minutes:
                minutes += 1
                print(f"{minutes} min: {done} cases, {findings} findings", flush=True)
    print(f"{done} cases from seed {options.seed} in {elapsed:.0f} s: {findings} findings")
    print("Calls:", ", ".join(f"{count} {status}" for status, count in statuses.most_common()))
    return 1 if findings else 0


def main() -> int:
    options = parse_arguments()
    if options.library:
        return fuzz(options)
    if options.coverage:
        options.coverage.mkdir(parents=True, exist_ok=True)
        return supervise(options.coverage.resolve(), coverage=True)
    with tempfile.TemporaryDirectory() as folder:
        return supervise(Path(folder), coverage=False)


if __name__ == "__main__":
    sys.exit(main())
