"""The images that the pinned files were made from: noise with a tint for each class."""

import os

import numpy as np
from PIL import Image

LABELS = ("red", "green", "blue")


def draw(random, count, tint=40):
    classes = np.arange(count) % 3
    tints = np.eye(3)[classes] * random.uniform(0, tint, (count, 1))
    return (random.uniform(0, 200, (count, 12, 12, 3)) + tints[:, None, None]).astype(np.uint8)


def write_images(folder, images):
    for number, image in enumerate(images):
        (folder / LABELS[number % 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / LABELS[number % 3] / f"{number}.png")
    return folder


def set_modification_times(folder):
    """A job labels a file again if its time has changed, and git does not keep times."""
    for path in folder.iterdir():
        os.utime(path, (1_700_000_000, 1_700_000_000))
