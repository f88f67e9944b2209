"""Networks for the CIFAR-10 jobs, small enough that one CPU core makes a pass in a few seconds."""

from torch import nn


def small(shape, n_classes, norm=lambda channels: nn.GroupNorm(4, channels)):
    """Two strided convolutions and a hidden layer: 62,000 weights."""
    channels, height, width = shape
    return nn.Sequential(
        *(nn.Conv2d(channels, 24, 4, stride=4, bias=False), norm(24), nn.ReLU()),
        *(nn.Conv2d(24, 48, 3, stride=2, padding=1, bias=False), norm(48), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(48 * (height // 8) * (width // 8), 64), nn.ReLU()),
        nn.Linear(64, n_classes),
    )


def small_batch_norm(shape, n_classes):
    return small(shape, n_classes, nn.BatchNorm2d)


class Block(nn.Module):
    """A residual block with torchvision's names, by which InCo finds its layers."""

    def __init__(self, width):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.GroupNorm(4, width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.GroupNorm(4, width)

    def forward(self, x):
        return (x + self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))).relu()


def resnet(shape, n_classes):
    """One stage of two residual blocks."""
    channels, height, width = shape
    return nn.Sequential(
        *(nn.Conv2d(channels, 24, 4, stride=4, bias=False), nn.GroupNorm(4, 24), nn.MaxPool2d(2), nn.ReLU()),
        nn.Sequential(Block(24), Block(24)),
        *(nn.Flatten(), nn.Linear(24 * (height // 8) * (width // 8), n_classes)),
    )
