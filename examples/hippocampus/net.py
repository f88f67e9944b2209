"""A small 3-D U-Net, a Dice loss and the Dice score. Logits are stretched, to grow sure in few steps."""

import torch
from torch import nn


def block(layer, channels):
    return nn.Sequential(layer, nn.GroupNorm(4, channels), nn.ReLU())


class UNet(nn.Module):
    def __init__(self, input_shape, n_classes, width=12):
        super().__init__()
        steps = [(input_shape[0], width), (width, 2 * width), (2 * width, 4 * width)]
        self.down = nn.ModuleList(block(nn.Conv3d(a, b, 3, 2, 1), b) for a, b in steps)
        self.up = nn.ModuleList(block(nn.ConvTranspose3d(b, a, 2, 2), a) for a, b in steps[:0:-1])
        self.mix = nn.ModuleList(block(nn.Conv3d(a, a, 3, 1, 1), a) for a, _ in steps[:0:-1])
        self.last = nn.Conv3d(width, n_classes, 1)
        nn.init.constant_(self.last.bias[:1], 1.0)  # most voxels are background

    def forward(self, x):
        skips = [x := layer(x) for layer in self.down][:-1]
        for up, mix in zip(self.up, self.mix, strict=True):
            x = mix(up(x) + skips.pop())
        return nn.functional.interpolate(4 * self.last(x), scale_factor=2, mode="trilinear")


def overlap(shares, masks):
    """Dice of each volume, averaged over the classes but the background."""
    truth = torch.stack([masks == label for label in range(1, shares.shape[1])], 1).flatten(2)
    shares = shares[:, 1:].flatten(2)
    return ((2 * (shares * truth).sum(2) + 1) / (shares.sum(2) + truth.sum(2) + 1)).mean(1)


def loss(outputs, masks):
    return 1 - overlap(outputs.softmax(1), masks)


def dice(outputs, masks):
    return overlap(outputs == outputs.amax(1, keepdim=True), masks)
