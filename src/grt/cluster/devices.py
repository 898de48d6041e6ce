"""Defines `Cluster`, which records, attests and runs a sealed job on the devices of a Dask cluster."""

import contextlib
import warnings
from collections.abc import Callable, Iterable
from typing import Self

import msgspec

from grt.cluster import replica
from grt.cluster.cluster_job import ClusterJob
from grt.cluster.connection import connected
from grt.cluster.team import Team, scheduler_errors
from grt.errors import InputError, TeeDied
from grt.files import StrPath
from grt.home.folder import Home
from grt.recordings.recording import Recording, RecordOptions
from grt.sealed.job import opening_command
from grt.sealed.manifests import Recordings, parse_manifest, recordings_of, require_training
from grt.sealed.model_file import SealedModel
from grt_trust.jobs.approval import Attestations
from grt_trust.jobs.documents import VERSION


class Cluster:
    """The devices of a Dask cluster. Each worker is the host of the device in its own $GRT_HOME.

    `address` is a running scheduler's. Or it is "local:N", which starts one on loopback, with `home`'s device
    and N - 1 simulated others. `warn` is told of each device that is missing or lost.
    """

    def __init__(
        self, address: str, *, home: Home | None = None, warn: Callable[[str], None] = warnings.warn
    ) -> None:
        self._warn = warn
        with contextlib.ExitStack() as on_failure:
            self.client = on_failure.enter_context(connected(address, home or Home.locate()))  # Dask's own
            self._stack = on_failure.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Leaves a running cluster, or stops a local one."""
        self._stack.close()

    def workers(self) -> dict[str, str]:
        """Returns the address of each device's worker, by the device's id, in the order of the ids."""
        with scheduler_errors(self.client):
            answers = self.client.run(replica.device_id, on_error="return")
        workers: dict[str, str] = {}
        for worker, answer in sorted(answers.items()):
            if not isinstance(answer, str):
                self._warn(f"the worker {worker} is left out: {answer}")
            elif workers.setdefault(answer, worker) != worker:
                self._warn(
                    f"the worker {worker} is left out, since {workers[answer]} has the same device; "
                    "give each worker a GRT_HOME of its own"
                )
        if not workers:
            raise InputError(
                "the cluster has no worker with a device; start `dask worker` where grt is installed"
            )
        return dict(sorted(workers.items()))

    def record(
        self,
        model: SealedModel,
        *,
        server: str | None = None,
        proxy: str | None = None,
        options: RecordOptions | None = None,
    ) -> dict[str, Recording]:
        """Records a training step on every device, and returns the recordings by the devices' ids.

        Each device uses its own recorder, or else `server`. By default all jobs are in one submission.
        """
        if not model.card.has_shares:
            raise InputError(
                "only training uses several devices; seal the model with `grt seal model --train`"
            )
        team, options = Team(self.client, self.workers(), self._warn), options or RecordOptions(chain=0)
        return team.run(replica.record, dict.fromkeys(team.workers, (model.skeleton, options, server, proxy)))

    def attest(
        self,
        manifest: bytes,
        recordings: Recordings,
        challenges: Iterable[bytes],
        *,
        engine: str | None = None,
        checkpoint: StrPath | None = None,
    ) -> ClusterJob:
        """Does what `Job.attest` does, on each of the manifest's devices that the cluster has."""
        team = self._team_for(manifest)
        files = recordings_of(parse_manifest(manifest), team.workers, recordings)
        begin = opening_command(manifest, files[0], challenges, checkpoint)
        reports = team.run(
            replica.attest,
            {
                device: (msgspec.structs.replace(begin, recording=recording.data), engine)
                for device, recording in zip(team.workers, files, strict=True)
            },
        )
        attestation = Attestations(VERSION, tuple(reports.values())).encode()
        return ClusterJob(manifest, team, attestation)

    def attach(self, manifest: bytes) -> ClusterJob:
        """Takes over the TEEs that were attested for this job, and then given back."""
        try:
            return ClusterJob(manifest, self._team_for(manifest))
        except TeeDied:
            raise InputError(
                "no TEE of the cluster is waiting for this job; run `grt job attest --cluster`, "
                "and get new approvals"
            ) from None

    def _team_for(self, manifest: bytes) -> Team:
        job = require_training(parse_manifest(manifest))
        if not job.model.has_shares:
            raise InputError("the model was sealed by a release that had one device; leave out --cluster")
        workers = self.workers()
        present = {device: workers[device] for device in job.devices if device in workers}
        if not present:
            raise InputError(
                "the cluster has none of the manifest's devices; start their workers, "
                "or record on this cluster and make a new manifest"
            )
        for device in job.devices:
            if device not in present:
                self._warn(f"device {device} has no worker; the work goes on with {len(present)}")
        return Team(self.client, present, self._warn)
