"""Prints what `grt release` approves, its outcome, and the news of a watch."""

import sys
import time

from grt.cli.output import ProgressDisplay, emit, report
from grt.hosted.release_report import ReleaseReport
from grt.hosted.releaser import ReleaseListener
from grt.sealed.manifest_summary import tee_lines, terms_lines, time_text


class ReleaseDisplay(ProgressDisplay, ReleaseListener):
    """With `--json`, stdout is kept for the outcome, so warnings go to stderr before the key leaves."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json
        self._has_described = False

    def __exit__(self, *failure: object) -> None:
        super().__exit__(*failure)
        if failure[0] is KeyboardInterrupt:
            for outcome in getattr(failure[1], "__notes__", ()):
                self.say(outcome)

    def approving(self, description: str, risks: list[str]) -> None:
        self._has_described = True
        if self._as_json:
            for risk in risks:
                self.say(f"warning: {risk}")
        else:
            self.erase()
            emit("\n".join([description, *risks]))

    def erase(self) -> None:
        """Clears the line of progress, which shares a terminal with stdout."""
        if sys.stderr.isatty():
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    def show(self, outcome: ReleaseReport) -> None:
        lines = []
        if not self._has_described:
            lines += [f"manifest {outcome.manifest}"] if outcome.manifest else []
            lines += [f"the host's device is {outcome.tee.id}", *tee_lines(outcome.tee)]
            lines += terms_lines(outcome.terms) if outcome.terms else ()
            lines += [*outcome.changes, *outcome.warnings]
        report(self._as_json, outcome.facts(), "\n".join([*lines, *outcome.state_lines()]))


class WatchDisplay(ReleaseListener):
    """A log on stderr, whose entries have their times, since they are read later."""

    def approving(self, description: str, risks: list[str]) -> None:
        self.note(
            "\n  ".join(["the TEE lacks the key, so the watch approves", *description.splitlines(), *risks])
        )

    def note(self, text: str) -> None:
        print(f"{time_text(time.time())} {text}", file=sys.stderr, flush=True)
