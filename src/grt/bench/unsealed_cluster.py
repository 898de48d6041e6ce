"""Trains on a cluster with nothing sealed, as the baseline of `grt bench devices`.

It has a sealed run's TEEs, recordings and Dask tasks, but its gradients travel in the clear.
Each worker has all the examples in its memory.
"""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Self

import numpy as np

import grt_models
from client_tee.protocol.training_loop import TrainingLoop, add_in_order
from grt.bench.training_job import Data
from grt.cluster import Cluster
from grt.cluster.team import Team
from grt.home.folder import Home
from grt.recordings.recording import Recording
from grt.tee.client import Tee
from grt.tensors.arrays import Array
from grt.training import Plan, TrainingStep
from grt.training.loaded_step import LoadedStep


class _PlainReplica:
    def __init__(self, network: str, batch: int, plan: Plan, data: Data, recording: Recording) -> None:
        self._tee = Tee(Home.locate())
        step = TrainingStep(grt_models.serialize(network), batch=batch)
        self._step = LoadedStep(self._tee, step, plan, recording)
        self._data, sizes = data, [len(examples["y"]) for examples in data]
        self._rounds = TrainingLoop(plan, sizes, batch, sizes).rounds_from(0)
        self._round = next(self._rounds)

    def compute(self, index: int, _source: None) -> Array | None:
        batch = self._round.batches[index]
        fields = [np.stack([self._data[party][name][at] for party, at in batch.examples]) for name in "xy"]
        return self._step.share(fields, batch.number)

    def add(self, shares: Sequence[Array]) -> float:
        assert self._round.settings is not None
        loss = self._step.update(reduce(add_in_order, shares[1:], shares[0].copy()), self._round.settings)
        self._round = next(self._rounds, self._round)
        return loss

    def weights(self) -> Array:
        return self._step.weights()

    def close(self) -> None:
        self._tee.close()


class UnsealedRun:
    def __init__(
        self,
        cluster: Cluster,
        network: str,
        batch: int,
        data: Data,
        plan: Plan,
        recordings: Mapping[str, Recording],
    ) -> None:
        self._team = Team(cluster.client, cluster.workers(), warnings.warn)
        sizes = [len(examples["y"]) for examples in data]
        self._loop = TrainingLoop(plan, sizes, batch, sizes)
        self._team.hold(
            _PlainReplica, {device: (network, batch, plan, data, it) for device, it in recordings.items()}
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._team.dismiss(_PlainReplica.close)

    def steps(self) -> Iterator[float]:
        for each in self._loop.rounds_from(0):
            yield self._team.all_gather(_PlainReplica.compute, [None] * len(each.batches), _PlainReplica.add)

    def weights(self) -> Array:
        return next(iter(self._team.ask(_PlainReplica.weights).values()))
