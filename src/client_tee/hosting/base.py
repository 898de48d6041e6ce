"""What the TEE's service asks of a hosted model. It stands apart, so that a replay loads none of the rest."""

import abc

from client_tee.protocol.commands import Answer, Command


class Hosting(abc.ABC):
    """The state of a TEE that hosts a model."""

    @abc.abstractmethod
    def execute(self, command: Command) -> Answer | None:
        """Carries out one of the host's commands."""

    @abc.abstractmethod
    def follow_revocations(self) -> None:
        """Acts on the lists of revocations that the TEE has just taken."""
