"""Defines what a policy can require of the way in which a TEE runs, be it a peer's or the home's own."""

from typing import NamedTuple

from grt_trust.boot.measured_boot import Configuration

ENGINES = ("cpu", "numpy", "cuda")
PLATFORMS = ("process", "optee")


class Requirements(NamedTuple):
    """The mechanisms that must all be active, and the engines and platforms to choose from, if any."""

    confinement: frozenset[str] = frozenset()
    engines: frozenset[str] = frozenset()
    platforms: frozenset[str] = frozenset()

    def summary(self) -> dict[str, list[str]]:
        return {key: sorted(names) for key, names in self._asdict().items() if names}

    def unmet_by(self, tee: Configuration) -> str:
        """Says what the TEE lacks, or returns "". The text continues a sentence such as "the TEE "."""
        for noun, used, allowed in (
            ("platform", tee.platform, self.platforms),
            ("engine", tee.engine, self.engines),
        ):
            if allowed and used not in allowed:
                return f"uses the {noun} {used}, and the policy requires {' or '.join(sorted(allowed))}"
        # The mechanisms confine a process under Linux, and a secure world is none.
        if tee.platform != "optee" and (missing := self.confinement.difference(tee.confinement)):
            return f"runs without {', '.join(sorted(missing))}, which the policy requires"
        return ""


NOTHING_REQUIRED = Requirements()
