"""MONAI's SegResNet on dict samples of differing sizes, with its own transforms, batches and loss."""

import numpy as np
from monai import data, losses, networks, transforms


def scans():
    made = [
        data.create_test_image_2d(24 + 8 * (n % 3), 32, 3, 8, 3, 0.2, 1, 0, np.random.RandomState(n))
        for n in range(60)
    ]
    rows = [{"image": image, "mask": mask} for image, mask in made]
    return data.Dataset(rows, transforms.RandFlipd(["image", "mask"], 0.5)), data.Dataset(rows)


def build(input_shape, n_classes):
    return networks.nets.SegResNet(2, in_channels=1, out_channels=1, blocks_down=(1, 1), blocks_up=(1,))


def collate(items):
    return data.pad_list_data_collate([transforms.ToTensord(["image", "mask"])(item) for item in items])


def step(model, batch):
    return losses.DiceLoss(sigmoid=True, reduction="none")(model(batch["image"]), batch["mask"]).flatten()
