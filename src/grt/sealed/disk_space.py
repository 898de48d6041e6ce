"""Estimates the disk space of a sealed job's results and checkpoints, for the host to reserve beforehand.

A record is one party's tensors for one run of the model: its inputs in a request, or its outputs in a result.
"""

import math
from collections.abc import Iterable, Mapping

from client_tee.protocol.record_layout import RecordLayout
from client_tee.protocol.tally import Tally
from gpuspec.shaders import ITEM_SIZES
from gpustack import skeleton
from grt.sealed.model_file import SealedModel
from grt_trust.jobs.checkpoints import HEADER_SIZE
from grt_trust.jobs.manifest import Manifest, NamedTensor
from grt_trust.jobs.receipts import MAX_ENCLOSURE_SIZE
from grt_trust.jobs.sealed_streams import CLOSING_MESSAGE_SIZE, WRAPPED_KEY_SIZE, framed_size, stream_size
from grt_trust.jobs.training_manifest import TrainingManifest

# Nobody knows how often a stage will repeat. This holds about 9,000 tokens of a language model.
REPEATS_SIZE = 256 << 10


def results_size(job: Manifest, party: str, request_sizes: Mapping[str, int]) -> int:
    """Returns the bytes to reserve for one receiver's results of one request.

    `request_sizes` has the size of each input owner's sealed request, as far as those are known; if none is,
    one record is assumed. The result is exact for one record and stages that run once, except that it has
    room for the largest receipt. Unless records are padded, results whose shapes vary get room for one record
    of the largest size, since they are usually far smaller than that.
    """
    records = min((_record_count(job, owner, size) for owner, size in request_sizes.items()), default=1)
    total = stream_size([]) + CLOSING_MESSAGE_SIZE + MAX_ENCLOSURE_SIZE
    for number, stage in enumerate(job.model.stages):
        layout = RecordLayout.of_outputs(job, party, stage)
        if layout.tensors:
            step = framed_size(1 + layout.largest)  # the first byte is the stage's number
            if number == 0:
                runs = records if layout.has_one_size else 1
            elif stage.until:
                runs = REPEATS_SIZE // step
            else:
                runs = 1
            total += step * max(1, min(runs, job.max_steps))
    return total


def _record_count(job: Manifest, owner: str, request_size: int) -> int:
    """Returns how many records of inputs a sealed request of this size holds at least."""
    record = framed_size(RecordLayout.of_inputs(job, owner).largest)
    return (request_size - stream_size([])) // max(1, record)


def checkpoint_size(job: TrainingManifest) -> int:
    """Returns the size of one checkpoint of this training job, in bytes."""
    return HEADER_SIZE + stream_size([Tally.of(job).numbers.nbytes, _total_size(job.kept_state)])


def trained_size(job: TrainingManifest, model: SealedModel) -> int:
    """Returns the bytes to reserve for one receiver's copy of the trained model.

    A receiver gets the losses, the trained parameters, and the model's template, into which they are filled.
    The last two take as much room as in the sealed model, where they follow the weights that are not trained.
    """
    slots = skeleton.decode(model.skeleton).weights
    untrained = sum(framed_size(math.prod(slot.shape) * ITEM_SIZES.get(slot.dtype, 0)) for slot in slots)
    parameters_and_template = max(0, model.stream_size() - untrained)
    losses = framed_size(Tally.of(job).numbers.nbytes)
    return WRAPPED_KEY_SIZE + losses + parameters_and_template + MAX_ENCLOSURE_SIZE


def _total_size(tensors: Iterable[NamedTensor]) -> int:
    return sum(math.prod(tensor.shape) * ITEM_SIZES.get(tensor.dtype, 0) for tensor in tensors)
