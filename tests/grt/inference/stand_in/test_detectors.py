"""torchvision's detectors as it exports them, with their suppression of boxes, and random weights."""

import importlib.util
import sys
from unittest.mock import Mock

import numpy as np
import pytest

import grt
from support.networks import oracle

REASON = "it needs torchvision; run scripts/test_libraries.sh"
torch = pytest.importorskip("torch", reason=REASON)
if not importlib.util.find_spec("torchvision"):
    pytest.skip(REASON, allow_module_level=True)

pytestmark = pytest.mark.filterwarnings("ignore")


def has_operators():
    return True


@pytest.fixture(scope="module")
def detection():
    """torchvision's detectors. Its compiled operators may be built for another PyTorch, and an export only
    traces them, so these stand in for them with results of the right shape.
    """
    library = torch.library.Library("torchvision", "FRAGMENT")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("nms", "qnms"):
            library.define(f"{name}(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
        library.define(
            "roi_align(Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height, "
            "SymInt pooled_width, int sampling_ratio, bool aligned) -> Tensor"
        )
        library.impl("nms", lambda boxes, scores, _: scores.argsort(descending=True)[:50], "CPU")
        library.impl(
            "roi_align", lambda x, rois, _, h, w, *rest: x.new_ones(len(rois), x.shape[1], h, w), "CPU"
        )
        patch.setattr(torch.ops, "load_library", Mock(side_effect=OSError))
        from torchvision.models import detection

        for name in ("torchvision.extension", "torchvision.ops.roi_align"):
            patch.setattr(sys.modules[name], "_has_ops", has_operators)
        yield detection


def export(network, path):
    """Random weights give usable scores only once the normalisations have seen some images."""
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = None
    with torch.no_grad():
        features = network.train().backbone(torch.rand(4, 3, 320, 320) * 2 - 1)
        if hasattr(network, "head"):
            network.head(list(features.values()))
    names = {"input_names": ["image"], "dynamic_axes": {"image": {1: "height", 2: "width"}}}
    torch.onnx.export(
        network.eval(), ([torch.rand(3, 240, 300)],), path, opset_version=17, dynamo=False, **names
    )


@pytest.mark.parametrize("name", ["ssdlite320_mobilenet_v3_large", "fasterrcnn_mobilenet_v3_large_320_fpn"])
def test_a_detector_finds_onnxruntimes_boxes_in_images_of_any_size(detection, name, server, tmp_path):
    torch.manual_seed(0)
    export(
        getattr(detection, name)(weights=None, weights_backbone=None, num_classes=5), tmp_path / "net.onnx"
    )
    rng = np.random.default_rng(0)
    reports = []
    with grt.Session(tmp_path / "net.onnx", server=server) as session:
        for size in ((240, 300), (200, 333), (350, 210), (201, 222)):
            feeds = {"image": rng.random((3, *size), np.float32)}
            have, want = session.run(None, feeds), oracle(tmp_path / "net.onnx", feeds).values()
            ours, theirs = (np.column_stack(list(outputs)) for outputs in (have, want))
            # Scores that are nearly equal may come in either order, or fall on either side of a threshold.
            distances = abs(ours[:, None] - theirs).max(axis=2)
            assert len(theirs) > 20 and min((distances.min(axis) < 0.5).mean() for axis in (0, 1)) > 0.95
            reports.append(session.last_report)
    assert reports[1] is reports[-1]
