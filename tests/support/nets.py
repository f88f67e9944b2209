"""Models with the features that federated systems get wrong, for jobs to name as nets:factory."""

import math

import torch
from torch import nn


def _inputs(shape):
    return math.prod(shape)


def small(shape, n_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(_inputs(shape), 8), nn.Tanh(), nn.Linear(8, n_classes))


def dropout(shape, n_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(_inputs(shape), 8), nn.Dropout(), nn.Linear(8, n_classes))


def normed(shape, n_classes):
    hidden = nn.Linear(_inputs(shape), 8, bias=False)
    return nn.Sequential(nn.Flatten(), hidden, nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, n_classes))


def normed_dropout(shape, n_classes):
    model = normed(shape, n_classes)
    model.insert(4, nn.Dropout())
    return model


def bf16(shape, n_classes):
    return small(shape, n_classes).bfloat16()


def bf16_normed(shape, n_classes):
    return normed(shape, n_classes).bfloat16()


def frozen(shape, n_classes):
    model = normed(shape, n_classes)
    model[:3].requires_grad_(False)
    return model


def tied(shape, n_classes):
    first, second = nn.Linear(8, 8), nn.Linear(8, 8)
    second.weight = first.weight
    middle = (first, nn.Tanh(), second, nn.Tanh())
    return nn.Sequential(nn.Flatten(), nn.Linear(_inputs(shape), 8), *middle, nn.Linear(8, n_classes))


def tied_head(shape, n_classes):
    first, last = nn.Linear(n_classes, n_classes), nn.Linear(n_classes, n_classes)
    last.weight = first.weight
    return nn.Sequential(nn.Flatten(), nn.Linear(_inputs(shape), n_classes), first, nn.Tanh(), last)


def headless(shape, n_classes):
    return nn.Sequential(nn.Conv2d(shape[0], n_classes, shape[1:]), nn.Flatten())


class _NormAct(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).tanh()


class _Residual(nn.Module):
    """In-place layers, a skip, one BatchNorm used twice, and others with each unusual setting."""

    def __init__(self, shape, n_classes):
        super().__init__()
        self.first = nn.BatchNorm2d(shape[0], momentum=None)
        self.stem, self.conv = (
            nn.Conv2d(shape[0], 4, 3, bias=False),
            nn.Conv2d(4, 4, 3, padding=1, bias=False),
        )
        self.twice, self.relu = nn.BatchNorm2d(4, momentum=0.3), nn.ReLU(inplace=True)
        self.plain = nn.BatchNorm2d(4, affine=False, track_running_stats=False)
        self.acting, self.head = _NormAct(4, eps=0.01), nn.Linear(4, n_classes)

    def forward(self, x):
        x = self.relu(self.twice(self.stem(self.first(x))))
        y = self.twice(self.conv(x))
        y += x
        return self.head(self.acting(self.relu(self.plain(y))).mean((2, 3)))


def residual(shape, n_classes):
    return _Residual(shape, n_classes)


class _Block(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)
        self.skip = nn.Identity() if inputs == width else nn.Conv2d(inputs, width, 1)

    def forward(self, x):
        return (self.skip(x) + self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))).relu()


def resnet(shape, n_classes):
    """Two stages of two blocks, at places 1 and 3."""
    first, second = (nn.Sequential(_Block(4, width), _Block(width, width)) for width in (4, 8))
    head = (nn.Flatten(), nn.Linear(8 * (shape[1] // 2) * (shape[2] // 2), n_classes))
    return nn.Sequential(nn.Conv2d(shape[0], 4, 3, padding=1), first, nn.MaxPool2d(2), second, *head)


class _Lookup(nn.Module):
    """A sparse embedding, a weight that is never used, and buffers that are constant."""

    def __init__(self, shape, n_classes):
        super().__init__()
        self.table, self.idle = nn.Embedding(2, 4, sparse=True), nn.Parameter(torch.ones(2))
        self.head = nn.Linear(4 * _inputs(shape), n_classes)
        self.register_buffer("keep", torch.tensor([True, True, True, False]))
        self.register_buffer("order", torch.arange(_inputs(shape)).flip(0))

    def forward(self, x):
        return self.head((self.table((x.flatten(1)[:, self.order] > 0).long()) * self.keep).flatten(1))


def lookup(shape, n_classes):
    return _Lookup(shape, n_classes)


class _Failing(nn.Linear):
    def forward(self, x):
        if self.training and x.min() < 0:  # as real rows are, and those of the trial are not
            raise ZeroDivisionError("a patient's name")
        return super().forward(x.flatten(1))


def failing(shape, n_classes):
    return _Failing(_inputs(shape), n_classes)
