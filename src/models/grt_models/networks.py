"""Defines the architecture of each network in the zoo, the models that benchmarks and tests run.

Each function builds one network out of `layers`, with seeded random weights. `zoo` offers them by name.
"""

import math

from grt_models.layers import FeatureMap, ZooNetwork

_CLASSES = 1000


def _classify(net: ZooNetwork, features: FeatureMap, *hidden: int, classes: int = _CLASSES) -> ZooNetwork:
    """Ends a network with dense layers of the `hidden` widths, a layer of class scores and a softmax."""
    x = net.flatten(features)
    for width in hidden:
        x = net.relu(net.dense(x, width))
    # A small gain keeps the softmax from saturating, which would hide the other classes' errors.
    net.node("Softmax", net.dense(x, classes, gain=0.5))
    return net


def mnist() -> ZooNetwork:
    """Builds LeNet, as Caffe has it."""
    net = ZooNetwork("mnist", (1, 1, 28, 28))
    x = net.input
    for channels in (20, 50):
        x = net.max_pool(net.conv(x, channels, 5), 2, 2)
    return _classify(net, x, 500, classes=10)


def alexnet() -> ZooNetwork:
    """Builds AlexNet, with its grouped convolutions and local response normalisation."""
    net = ZooNetwork("alexnet", (1, 3, 227, 227))
    x = net.relu(net.conv(net.input, 96, 11, stride=4))
    x = net.max_pool(net.node("LRN", x, size=5), 3, 2)
    x = net.relu(net.conv(x, 256, 5, pad=2, groups=2))
    x = net.max_pool(net.node("LRN", x, size=5), 3, 2)
    for channels, groups in ((384, 1), (384, 2), (256, 2)):
        x = net.relu(net.conv(x, channels, 3, pad=1, groups=groups))
    return _classify(net, net.max_pool(x, 3, 2), 4096, 4096)


def mobilenet() -> ZooNetwork:
    """Builds MobileNet version 1, at width 1.0."""
    net = ZooNetwork("mobilenet", (1, 3, 224, 224))
    bounds = net.uniform((), 0, 0), net.uniform((), 6, 6)  # the constants 0 and 6, for ReLU6

    def layer(x: FeatureMap, channels: int, size: int, stride: int = 1, groups: int = 1) -> FeatureMap:
        x = net.conv(x, channels, size, stride, pad=size // 2, groups=groups, bias=False)
        return net.node("Clip", net.batch_norm(x), *bounds)

    x = layer(net.input, 32, 3, stride=2)
    for channels, blocks in ((64, 1), (128, 2), (256, 2), (512, 6), (1024, 2)):
        for block in range(blocks):
            stride = 2 if block == 0 and channels > 64 else 1
            depthwise = layer(x, x.shape[1], 3, stride, groups=x.shape[1])
            x = layer(depthwise, channels, 1)
    return _classify(net, net.global_pool(x))


def squeezenet() -> ZooNetwork:
    """Builds SqueezeNet version 1.0."""
    net = ZooNetwork("squeezenet", (1, 3, 224, 224))
    x = net.relu(net.conv(net.input, 96, 7, stride=2))
    for stage in ((16, 16, 32), (32, 48, 48, 64), (64,)):
        x = net.max_pool(x, 3, 2, ceil=True)
        for width in stage:
            x = net.relu(net.conv(x, width, 1))
            branches = [net.relu(net.conv(x, 4 * width, size, pad=size // 2)) for size in (1, 3)]
            x = net.node("Concat", *branches, shape=(1, 8 * width, *x.shape[2:]), axis=1)
    x = net.relu(net.conv(x, _CLASSES, 1))
    net.node("Softmax", net.flatten(net.global_pool(x)))
    return net


def resnet12() -> ZooNetwork:
    """Builds ResNet-12: four residual blocks of three convolutions, for miniImageNet's images and classes."""
    net = ZooNetwork("resnet12", (1, 3, 84, 84))
    x = net.input
    for channels in (64, 128, 256, 512):
        shortcut = net.batch_norm(net.conv(x, channels, 1, bias=False))
        for layer in range(3):
            if layer > 0:
                x = net.relu(x)
            x = net.batch_norm(net.conv(x, channels, 3, pad=1, bias=False))
        x = net.max_pool(net.relu(net.node("Add", x, shortcut)), 2, 2)
    return _classify(net, net.global_pool(x), classes=100)


def vgg16() -> ZooNetwork:
    """Builds VGG-16: thirteen convolutions and three dense layers."""
    net = ZooNetwork("vgg16", (1, 3, 224, 224))
    x = net.input
    for channels, layers in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(layers):
            x = net.relu(net.conv(x, channels, 3, pad=1))
        x = net.max_pool(x, 2, 2)
    return _classify(net, x, 4096, 4096)


def cifar_resnet(depth: int) -> ZooNetwork:
    """Builds a CIFAR-10 ResNet of "Deep Residual Learning for Image Recognition".

    A shortcut that changes size is a projection.
    """
    net = ZooNetwork(f"resnet{depth}", (1, 3, 32, 32))

    def layer(x: FeatureMap, channels: int, size: int, stride: int = 1) -> FeatureMap:
        return net.batch_norm(net.conv(x, channels, size, stride, pad=size // 2, bias=False))

    x = net.relu(layer(net.input, 16, 3))
    for channels in (16, 32, 64):
        for _ in range((depth - 2) // 6):
            stride = channels // x.shape[1]
            shortcut = x if stride == 1 else layer(x, channels, 1, stride)
            x = layer(net.relu(layer(x, channels, 3, stride)), channels, 3)
            x = net.relu(net.node("Add", x, shortcut))
    return _classify(net, net.global_pool(x), classes=10)


def digits() -> ZooNetwork:
    """Builds a small residual network for images of 8 by 8."""
    net = ZooNetwork("digits", (1, 1, 8, 8))
    x = net.relu(net.batch_norm(net.conv(net.input, 16, 3, pad=1, bias=False)))
    x = net.relu(net.node("Add", x, net.batch_norm(net.conv(x, 16, 3, pad=1, bias=False))))
    return _classify(net, net.max_pool(x, 2, 2), 64, classes=10)


def chain(layers: int) -> ZooNetwork:
    """Builds a chain of residual layers. Each adds little, so the input affects the output at any depth."""
    if layers < 1:
        raise ValueError("a chain has at least one layer")
    net = ZooNetwork("chain", (1, 16))
    x = net.input
    for _ in range(layers):
        x = net.node("Add", x, net.node("Tanh", net.dense(x, 16, gain=1 / math.sqrt(layers))))
    return net
