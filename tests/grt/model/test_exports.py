"""Whole networks, as real exporters wrote them. GRT_ALL_NETWORKS=1 adds the large ones."""

import os

import numpy as np
import pytest

from grt.model import Model
from support.exports import light_model, ocr_model, scrambled
from support.networks import assert_matches_oracle

SMALL = ["squeezenet", "shufflenet"]
LARGE = ["bvlc_alexnet", "densenet121", "inception_v1", "inception_v2", "resnet50", "vgg19", "zfnet512"]


def assert_runs_and_hides_its_weights(model, shape):
    (port,) = Model.load(model).inputs
    feeds = {port.name: np.random.default_rng(0).standard_normal(shape, np.float32)}
    split = assert_matches_oracle(model, feeds)
    other = Model.load(scrambled(model)).split({port.name: shape})
    assert other.skeleton == split.skeleton
    assert not np.array_equal(next(other.weights()), next(split.weights()))


@pytest.mark.parametrize("name", SMALL + (LARGE if os.environ.get("GRT_ALL_NETWORKS") else []))
def test_a_light_network(name):
    assert_runs_and_hides_its_weights(light_model(name, seed=0), (1, 3, 224, 224))


@pytest.mark.parametrize(
    ("name", "shape", "scores"),
    [
        ("ch_ppocr_mobile_v2.0_cls_infer", (2, 3, 48, 192), "Softmax"),
        ("ch_PP-OCRv4_det_infer", (1, 3, 96, 160), "Sigmoid"),
        ("ch_PP-OCRv4_rec_infer", (1, 3, 48, 96), "Softmax"),
    ],
)
def test_an_ocr_model(cache, name, shape, scores):
    model = ocr_model(cache, name)
    # On noise the last activation saturates, and would hide any error.
    last = [node for node in model.graph.node if node.op_type == scores][-1]
    last.op_type = "Identity"
    del last.attribute[:]
    assert_runs_and_hides_its_weights(model, shape)
