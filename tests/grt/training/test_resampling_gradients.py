"""The gradients of operators that resample, scatter and rearrange, against finite differences and PyTorch."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import grt
from grt.training import TrainingStep
from support.exported_training import assert_trains_as_in_pytorch
from support.resampling_cases import CASES
from support.training import after_a_layer, assert_gradients, floats, ints, node


@pytest.mark.parametrize("name", CASES)
def test_a_gradient_matches_finite_differences(name):
    assert_gradients(CASES[name])


@st.composite
def resizes(draw):
    mode = draw(st.sampled_from(["nearest", "linear", "cubic"]))
    transforms = ["half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "align_corners", "asymmetric"]
    attributes = {
        "coordinate_transformation_mode": draw(
            st.sampled_from([*transforms, "tf_half_pixel_for_nn", "tf_crop_and_resize"])
        ),
        "nearest_mode": draw(st.sampled_from(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])),
        "exclude_outside": draw(st.integers(0, 1)) if mode == "cubic" else 0,
        "antialias": draw(st.integers(0, 1)),
    }
    weights = {"roi": floats(0.1, -0.2, 0.8, 1.1)}
    if draw(st.booleans()):
        weights["scales"] = floats(*(draw(st.sampled_from([0.4, 0.5, 1, 1.1, 2, 2.5, 3])) for _ in "hw"))
    else:
        weights["sizes"] = ints(*(draw(st.integers(1, 13)) for _ in "hw"))
    inputs = "a roi scales" if "scales" in weights else "a roi  sizes"
    return after_a_layer(node("Resize", inputs, mode=mode, axes=[2, 3], **attributes), **weights)


@pytest.mark.slow
@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(resizes())
def test_any_resize(model):
    assert_gradients(model)


def test_a_scatter_that_multiplies_is_refused():
    scatter = node("ScatterElements", "a places a", axis=3, reduction="mul")
    with pytest.raises(grt.InputError, match="ScatterElements that makes 'y': reduction mul"):
        TrainingStep(after_a_layer(scatter, places=np.zeros((3, 4, 6, 5), int)))


@pytest.mark.parametrize(
    ("nodes", "stored"),
    [
        (
            [node("RoiAlign", "a boxes images")],
            {"boxes": floats(0, 0, 3, 3) * np.ones((3, 1), "f4"), "images": ints(0, 1, 2)},
        ),
        ([node("TensorScatter", "a a")], {"opset": 24}),
    ],
)
def test_an_operator_with_no_rule_is_refused_by_name(nodes, stored):
    with pytest.raises(grt.InputError, match=f"operator '{nodes[0].op_type}' cannot be trained"):
        TrainingStep(after_a_layer(*nodes, **stored))


def test_quantising_is_refused_since_its_gradient_is_zero():
    rounded = node("QuantizeLinear", "a step", "codes"), node("DequantizeLinear", "codes step")
    with pytest.raises(grt.InputError, match=r"QuantizeLinear that makes 'codes': .* no gradient"):
        TrainingStep(after_a_layer(*rounded, step=np.float32(0.1)))


def in_pytorch(torch):
    """Functions of images [3, 4, 6, 6], which the exporter writes with the operators under test."""
    F = torch.nn.functional

    def assigned(a):
        y = a.tanh() + 1
        y[:, 1:3] = a[:, :2] * 2
        return y

    def sampled(mode, padding):
        return lambda a: F.grid_sample(a, a[:, :2].permute(0, 2, 3, 1) * 2, mode, padding, mode == "bicubic")

    places, window = torch.rand(3, 4, 6, 6).argsort(3)[..., :3], torch.hann_window(16)
    return {
        "nearest": lambda a: F.interpolate(a, (9, 4)),
        "bilinear": lambda a: F.interpolate(a, (9, 4), mode="bilinear", align_corners=True),
        "bicubic": lambda a: F.interpolate(a, scale_factor=1.5, mode="bicubic"),
        "reflect": lambda a: F.pad(a, (2, 1, 0, 3), "reflect"),
        "replicate": lambda a: F.pad(a, (2, 1, 0, 3), "replicate"),
        "circular": lambda a: F.pad(a, (2, 1, 0, 3), "circular"),
        "transposed_convolution": lambda a: F.conv_transpose2d(
            a, a[:1, :, :3, :2].transpose(0, 1), None, 2, 1, 1, 2
        ),
        "split": lambda a: (parts := a.split([1, 2, 1], 1))[0] * parts[2],
        "topk": lambda a: a.topk(2, 2).values,
        "assignment": assigned,
        "scatter": lambda a: a.scatter(3, places, a[..., :3].tanh()),
        "scatter_add": lambda a: a.scatter_add(3, places // 2, a[..., :3].tanh()),
        "lp_pool": lambda a: F.lp_pool2d(a, 2, 2),
        "local_response_norm": lambda a: F.local_response_norm(a, 3, 0.8),
        "stft": lambda a: a.flatten(1).stft(16, 6, window=window, return_complex=False) / 4,
        "affine_grid": lambda a: F.grid_sample(
            a, F.affine_grid(a[:, 0, :2, :3], a.shape, False), align_corners=False
        ),
        "pixel_shuffle": lambda a: F.pixel_shuffle(a, 2),
        "fold": lambda a: F.fold(a.flatten(2), (7, 7), 2),
        "grid_sample": sampled("bilinear", "zeros"),
        "cubic_grid_sample": sampled("bicubic", "border"),
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("nearest", "bilinear", "bicubic", "reflect", "replicate", "split", "topk", "assignment", "scatter"),
        *("pixel_shuffle", "fold", "grid_sample", "cubic_grid_sample", "affine_grid", "circular"),
        *("transposed_convolution", "scatter_add", "lp_pool", "local_response_norm", "stft"),
    ],
)
def test_an_operator_trains_as_in_pytorch(name):
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    torch.manual_seed(0)
    function = in_pytorch(torch)[name]

    class Module(torch.nn.Conv2d):
        def forward(self, x):
            return function(super().forward(x))

    assert_trains_as_in_pytorch(Module(4, 4, 1), torch.randn(3, 4, 6, 6), "squared-error", steps=2)


@pytest.mark.slow
def test_a_u_net_trains_as_in_pytorch():
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    nn = torch.nn

    def block(inputs, outputs):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, padding_mode="reflect"), nn.ReLU())

    class UNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.top, self.middle = block(1, 4), nn.Sequential(nn.MaxPool2d(2), block(4, 8))
            self.bottom = nn.Sequential(nn.MaxPool2d(2), block(8, 8), nn.Upsample(scale_factor=2))
            self.up = nn.Sequential(block(16, 4), nn.Upsample(scale_factor=2, mode="bilinear"))
            self.head = nn.Conv2d(8, 3, 1)

        def forward(self, x):
            middle = self.middle(top := self.top(x))
            return self.head(torch.cat([top, self.up(torch.cat([middle, self.bottom(middle)], 1))], 1))

    torch.manual_seed(0)
    assert_trains_as_in_pytorch(UNet(), torch.randn(4, 1, 16, 16))
