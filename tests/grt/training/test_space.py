"""Training reserves its space before it spends the approvals, and outlasts a disk that fills later."""

import io
import json
import resource
import sys

import pytest

import grt
from grt.sealed import disk_space
from grt.sealed.manifests import parse_manifest
from grt_trust.jobs.checkpoints import claimed_header
from support.commands import GRT, Device
from support.disks import on_small_disk, with_file_limit
from support.sealed import waiting
from support.training import opened

# The result here is smaller than the lowest limit that grt starts under, so this skips that check.
UNDER_ANY_LIMIT = """
import grt.cli
grt.cli.require_workable_limits = lambda: None
grt.cli.main()
"""
# Takes every free byte of the disk after each step, and prints the steps that were saved.
GREEDY_NEIGHBOUR = """
import contextlib, pathlib, shutil, sys
from grt.home.folder import Home
from grt.tee.keepalive import AttachedTee
from grt.sealed import Job, SealedData, SealedModel
from grt.sealed.manifests import parse_manifest

manifest, (model, *data) = pathlib.Path("job.json").read_bytes(), sys.argv[1:]
with (
    Job(manifest, AttachedTee(Home.locate(), parse_manifest(manifest).digest())) as job,
    open("small/result", "wb") as result,
    open("small/junk", "wb", buffering=0) as junk,
):
    steps = job.train(SealedModel(model), list(map(SealedData, data)), {"bob": result}, "small/checkpoint")
    saved = []
    for progress in steps:
        saved += [progress.step] if progress.saved else []
        with contextlib.suppress(OSError):
            while junk.write(bytes(4096)):
                pass
shutil.copy("small/result", "result")
print(saved)
"""


@pytest.fixture
def host(world, tmp_path):
    """Its TEE is waiting, with every approval."""
    host, manifest = Device(tmp_path), world.manifest(receivers=["bob"])
    host.home = world.host.folder
    (tmp_path / "job.json").write_bytes(manifest)
    with waiting(world, manifest):
        yield host


def trained(world, host):
    manifest, result = ((host.folder / name).read_bytes() for name in ("job.json", "result"))
    return opened(world.bob, manifest, result).model


def command(world, checkpoint, result):
    files = [f"--model={world.folder / 'model.sealed'}", *(f"--data={each.path}" for each in world.data)]
    return ["job", "run", "job.json", *files, "--checkpoint", checkpoint, "-o", result]


def test_a_limit_or_a_full_device_leaves_the_tee_waiting(world, plain, host):
    done = with_file_limit(host, 600, *GRT, *command(world, "checkpoint", "result"))
    assert done.returncode == 2 and "`ulimit -f`) is too low" in done.stderr
    done = with_file_limit(
        host, 600, sys.executable, "-c", UNDER_ANY_LIMIT, *command(world, "checkpoint", "result")
    )
    assert done.returncode == 2 and "bytes for result: file too large" in done.stderr
    assert "/dev/full: no space" in host.refusal(2, *command(world, "/dev/full", "result"))
    assert [path.name for path in host.folder.iterdir()] == ["job.json"]
    host.run(*command(world, "checkpoint", "result"))
    assert trained(world, host) == plain[1]


def test_a_small_disk_is_refused_and_one_that_fills_later_loses_nothing(world, plain, host):
    # A checkpoint takes one page, and a new one lies beside the last until it is whole.
    page = resource.getpagesize() >> 10
    result = disk_space.trained_size(parse_manifest(world.manifest()), world.model) // 1024 // page + 1
    done = on_small_disk(host, (result + 1) * page, *GRT, *command(world, "small/checkpoint", "small/result"))
    assert done.returncode == 2 and "bytes for small/checkpoint: no space left" in done.stderr
    files = [world.folder / "model.sealed", *(each.path for each in world.data)]
    done = on_small_disk(host, (result + 7) * page, sys.executable, "-c", GREEDY_NEIGHBOUR, *files)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [4, 8, 12, 16] and trained(world, host) == plain[1]


def test_a_checkpoint_that_cannot_be_stored_is_skipped(venture, plain, tmp_path):
    (folder := tmp_path / "disk").mkdir()
    manifest, result, warnings, saved = venture.manifest(receivers=["bob"]), io.BytesIO(), [], []
    job = venture.approved(manifest)
    for progress in job.train(
        venture.model, venture.data, {"bob": result}, folder / "it", warn=warnings.append
    ):
        saved += [progress.step] if progress.saved else []
        if progress.step == 5:
            folder.rename(tmp_path / "away")
        elif progress.step == 13:
            (tmp_path / "away").rename(folder)
            assert claimed_header((folder / "it").read_bytes(), "it").step == 4
    assert saved == [4, 16] and [path.name for path in folder.iterdir()] == ["it"]
    assert ["step 8: cannot write" in warnings[0], "step 12: cannot write" in warnings[1]] == [True, True]
    assert opened(venture.bob, manifest, result.getvalue()).model == plain[1]


def test_what_is_reserved_is_what_is_written(venture, checkpoint):
    job = parse_manifest(manifest := venture.manifest())
    _, files = venture.train(manifest, checkpoint)
    assert disk_space.checkpoint_size(job) == checkpoint.stat().st_size
    assert disk_space.trained_size(job, venture.model) == len(files["bob"])


def test_a_file_that_is_opened_for_appending_gets_no_padding(venture, plain, checkpoint):
    job = venture.approved(manifest := venture.manifest(receivers=["bob"]))
    with (path := checkpoint.with_name("result")).open("ab") as result:
        list(job.train(venture.model, venture.data, {"bob": result}, checkpoint))
    assert opened(venture.bob, manifest, path.read_bytes()).model == plain[1]
    with pytest.raises(grt.InputError, match="has trained"):
        job.train(venture.model, venture.data, {"bob": io.BytesIO()}, checkpoint.with_name("new"))
