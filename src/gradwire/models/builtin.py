"""Defines the built-in models, which need nothing but torch."""

from collections.abc import Callable
from itertools import pairwise

from torch import Tensor, nn

_CLASSES = 1000


def _mlp(*widths: int) -> nn.Module:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def _conv_norm(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return [conv, nn.BatchNorm2d(outputs)]


class _Residual(nn.Module):
    """Implements a ResNet block, either the basic one or the bottleneck."""

    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        if bottleneck:
            convs = [(inputs, width, 1, 1), (width, width, 3, stride), (width, 4 * width, 1, 1)]
        else:
            convs = [(inputs, width, 3, stride), (width, width, 3, 1)]
        layers = [layer for conv in convs for layer in (*_conv_norm(*conv), nn.ReLU())]
        self.body = nn.Sequential(*layers[:-1])
        reshapes = stride != 1 or inputs != self.outputs
        shortcut = _conv_norm(inputs, self.outputs, 1, stride) if reshapes else []
        self.skip = nn.Sequential(*shortcut)

    def forward(self, images: Tensor) -> Tensor:
        return nn.functional.relu(self.body(images) + self.skip(images))


def _resnet(depths: tuple[int, ...], bottleneck: bool) -> nn.Module:
    channels = 64
    layers = [*_conv_norm(3, channels, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    for stage, depth in enumerate(depths):
        for index in range(depth):
            block = _Residual(channels, 64 << stage, 2 if stage and not index else 1, bottleneck)
            layers.append(block)
            channels = block.outputs
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, _CLASSES)]
    return nn.Sequential(*layers, *head)


def _vgg16() -> nn.Module:
    layers: list[nn.Module] = []
    channels = 3
    for width, depth in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(depth):
            layers += [nn.Conv2d(channels, width, 3, padding=1), nn.ReLU()]
            channels = width
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers, nn.Flatten(), _mlp(channels * 7 * 7, 4096, 4096, _CLASSES))


def _transformer() -> nn.Module:
    layers = [nn.TransformerEncoderLayer(512, 8, 2048, 0.0, batch_first=True) for _ in range(6)]
    return nn.Sequential(*layers)


MODULES: dict[str, Callable[[], nn.Module]] = {
    "mlp": lambda: _mlp(784, 2048, 2048, 2048, 10),
    "mlp-small": lambda: _mlp(784, 256, 10),
    "resnet18": lambda: _resnet((2, 2, 2, 2), bottleneck=False),
    "resnet50": lambda: _resnet((3, 4, 6, 3), bottleneck=True),
    "resnet101": lambda: _resnet((3, 4, 23, 3), bottleneck=True),
    "resnet152": lambda: _resnet((3, 8, 36, 3), bottleneck=True),
    "vgg16": _vgg16,
    "transformer": _transformer,
}
