"""How much room a job's results and checkpoints need, so that the host can reserve it before it starts."""

import math
from collections.abc import Iterable, Mapping

from gpuspec.shaders import ITEM_SIZES
from gpustack import skeleton
from grt.sealed.model_file import SealedModel
from grt_trust.jobs.checkpoints import HEADING_SIZE
from grt_trust.jobs.manifest import Manifest, NamedTensor
from grt_trust.jobs.sealed_streams import NOTE_SIZE, WRAPPED_KEY_SIZE, framed_size, stream_size
from grt_trust.jobs.training_manifest import TrainingManifest

# Nobody knows how often a stage will repeat. This holds about 9,000 tokens of a language model.
REPEATS_SIZE = 256 << 10


def results_size(job: Manifest, party: str, request_sizes: Mapping[str, int]) -> int:
    """Of one receiver's results, given the size of each owner's request, as far as those are known.

    It is exact for one record and stages that run once. It counts one record if no size is known.
    """
    records = min((_records(job, owner, size) for owner, size in request_sizes.items()), default=1)
    total = stream_size([]) + NOTE_SIZE
    for number, stage in enumerate(job.model.stages):
        if names := job.outputs_for(party, stage):
            step = framed_size(1 + _size(port for port in job.model.outputs if port.name in names))
            runs = records if number == 0 else REPEATS_SIZE // step if stage.until else 1
            total += step * max(1, min(runs, job.max_steps))
    return total


def _records(job: Manifest, owner: str, request_size: int) -> int:
    names = job.inputs_of(owner)
    record = framed_size(_size(port for port in job.model.inputs if port.name in names))
    return (request_size - stream_size([])) // max(1, record)


def checkpoint_size(job: TrainingManifest) -> int:
    state = job.model.inputs[len(job.model.stages[0].inputs) :]
    return HEADING_SIZE + stream_size([_history_size(job), _size(state)])


def trained_size(job: TrainingManifest, model: SealedModel) -> int:
    """The model's stream holds the skeleton's weights, and then all that a receiver gets but the history."""
    slots = skeleton.decode(model.skeleton).weights
    kept_back = sum(framed_size(math.prod(slot.shape) * ITEM_SIZES.get(slot.dtype, 0)) for slot in slots)
    rest = max(0, model.stream_size() - kept_back)
    return WRAPPED_KEY_SIZE + framed_size(_history_size(job)) + rest


def _history_size(job: TrainingManifest) -> int:
    return 8 * (job.plan.epochs + 1)


def _size(ports: Iterable[NamedTensor]) -> int:
    return sum(math.prod(port.shape) * ITEM_SIZES.get(port.dtype, 0) for port in ports)
