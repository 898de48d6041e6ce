"""Defines `ClusterJob`, the host's side of a training job whose TEEs are on a cluster's devices."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

from grt.cluster.cluster_tee import ClusterTee
from grt.cluster.team import Team
from grt.files import StrPath
from grt.sealed.data_file import SealedData
from grt.sealed.job import Job
from grt.sealed.manifests import require_training
from grt.sealed.model_file import SealedModel
from grt.sealed.training_host import Progress, in_manifest_order


class ClusterJob(Job):
    """A `grt.sealed.Job` with a TEE on each of several devices."""

    def __init__(self, manifest: bytes, team: Team, attestation: bytes = b"") -> None:
        self._team, self._tees = team, ClusterTee(team, manifest)
        super().__init__(manifest, self._tees, attestation)

    @property
    def devices(self) -> list[str]:
        """The ids of the devices that have not been lost."""
        return list(self._team.workers)

    def give_back(self) -> None:
        """Leaves the TEEs waiting for an hour, for `Cluster.attach`."""
        self._tees.give_back()

    def train(
        self,
        model: SealedModel,
        data: Sequence[SealedData],
        results: Mapping[str, BinaryIO],
        checkpoint: StrPath,
        resume: bool = False,
        *,
        warn: Callable[[str], None] = warnings.warn,
    ) -> Iterator[Progress]:
        """Does what `Job.train` does. The workers read the data themselves, if they all see its files."""
        steps = super().train(model, data, results, checkpoint, resume, warn=warn)
        in_order = in_manifest_order(require_training(self._manifest), data)
        self._tees.offer_data([Path(dataset.path).absolute() for dataset in in_order])
        return steps
