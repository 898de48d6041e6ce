"""Runs the replayer's test vectors on a port's own cryptography and decompression.

python scripts/check_port.py libraries.c -lcrypto -lzstd

The arguments go to `cc`: C files that define the eight library functions of grt_board.h, and their flags.
Leave the board's ten functions out, since the vectors play the GPU.
"""

import functools
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.conformance import cases, in_c, vectors


def main(arguments):
    if not arguments or arguments[0] in ("-h", "--help"):
        print(__doc__.strip())
        return 0 if arguments else 2
    with tempfile.TemporaryDirectory() as folder:
        try:
            library = in_c.Library(in_c.build_with_libraries(folder, arguments))
        except (subprocess.CalledProcessError, OSError) as error:
            cause = error if isinstance(error, OSError) else "see the compiler's messages above"
            print(
                f"cannot build the replayer with these files ({cause}); they must define the eight library "
                "functions of grt_board.h, and none named grt_board_",
                file=sys.stderr,
            )
            return 2
    failures = 0
    for name, case in (every := vectors.load()).items():
        try:
            cases.check(case, functools.partial(in_c.CReplayer, library))
        except AssertionError as error:
            failures += 1
            print(f"{name}: {error!s:.400}", flush=True)
    print(f"{len(every) - failures} of {len(every)} vectors pass")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
