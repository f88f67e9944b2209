"""Finding the images under a folder, and their classes from its shape."""

from __future__ import annotations

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import numpy as np

from unskew.base.text import listed, natural_key, printable
from unskew.data.images.rows import Images, image_files
from unskew.data.labels import read_labels
from unskew.data.limits import IMAGE_SUFFIXES
from unskew.data.names import class_key
from unskew.data.spec import DataSpec
from unskew.errors import InputError

log = logging.getLogger(__name__)

Place = tuple[str, ...]  # the folders from the root down to a file, and its name

_CLUTTER = ("__macosx", "thumbs.db", "desktop.ini", "@eadir")
_UNREAD = (".heic", ".heif", ".avif", ".jxl", ".jp2", ".dcm", ".dicom", ".nii", ".nii.gz", ".dng", ".svs")
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
_TRAINING = re.compile(r"(?<![a-z])(train(ing)?|trainval|trn)(set|data)?(?![a-z])")
_SCORING = re.compile(
    r"(?<![a-z])(test(ing)?|val(id(ation)?)?|dev|eval(uation)?|holdout)(set|data)?(?![a-z])"
)
_NO_CLASSES = "its images are not in a folder for each class"


def read_images(root: Path, spec: DataSpec, *, labelled: bool) -> Images:
    """A folder with a folder for each class; without labels, also any folder of images or a single one."""
    base, files = (root, list(_files(root, frozenset()))) if root.is_dir() else (root.parent, [(root.name,)])
    places = [place for place in files if place[-1].lower().endswith(tuple(IMAGE_SUFFIXES))]
    if labelled:
        _check_none_lost(root, files, places)
    if not places:
        raise InputError(
            f"{root} has no images. Give a folder with a folder of PNG or JPEG files for each class, "
            "or the path of a table itself.",
            public="its data has no rows",
        )
    if labelled:
        places = [place for place in places if len(place) > 1]
        _check_classes(root, places, spec)
    if strays := ["/".join(place) for place in sorted(set(files) - set(places))]:
        why = "not images" + " in a class's folder" * labelled
        log.warning("%s: skipped files that are %s: %s.", printable(str(root)), why, listed(strays, 3))
    paths = [base.joinpath(*place) for place in places]
    if not labelled:
        return image_files(str(root), paths, None, spec)
    folders, codes = np.unique([place[0] for place in places], return_inverse=True)
    names = [os.fsencode(folder).decode(errors="replace") for folder in folders]
    return image_files(str(root), paths, read_labels(names, codes, spec, str(root)), spec)


def _check_none_lost(root: Path, files: Collection[Place], places: list[Place]) -> None:
    """A folder of nothing but unreadable images would be a class that is missing."""
    found = {place[0] for place in places}
    unread = [place for place in files if len(place) > 1 and place[-1].lower().endswith(_UNREAD)]
    if lost := [place for place in unread if place[0] not in found]:
        raise InputError(
            f"{root}: the images in {listed(dict.fromkeys(place[0] for place in lost))} are in a format that "
            f"is not read from folders of images, such as {listed(lost[0][-1:])}. For DICOM or NIfTI, set "
            'data.files = ["scan"]; convert others to PNG or TIFF.',
            public="its images are in a format that can't be read",
        )


def _check_classes(root: Path, places: list[Place], spec: DataSpec) -> None:
    """Refuse a tree whose top folders are not classes. Those that the job names are."""
    if not places:
        raise InputError(
            f"{root} has no folders of images. Put each class's images in a folder named after it, "
            "and give the folder that holds those.",
            public=_NO_CLASSES,
        )
    below: dict[str, set[Place]] = defaultdict(set)  # by top folder, the ways on to its images
    for place in places:
        below[place[0]].add(place[1:-1])
    if not set(map(class_key, below)) <= set(map(class_key, (*(spec.classes or ()), *spec.relabel))):
        if _are_splits(below):
            raise _splits(root, below)
        if inner := sorted({f"{top}/{way[0]}" for top, ways in below.items() for way in ways if way}):
            log.warning(
                "%s: the classes are its top folders (%s), not those within (%s). If that is wrong, give "
                "the folder that holds the classes; if it is right, list them in data.classes.",
                *(printable(str(root)), listed(below, 4), listed(inner, 3)),
            )


def _are_splits(below: Mapping[str, Collection[Place]]) -> bool:
    """By their shape, as they hold the same folders, or else by their names."""
    inner = [{class_key(way[-1]) for way in ways if way} for ways in below.values()]
    inner = [{name for name in names if not _is_split(name)} - {"images", "masks"} for names in inner]
    holders = Counter(name for names in inner for name in names)
    shared = sum(count > 1 for count in holders.values())
    if shared >= 2 and 2 * shared > len(holders) and len(below) <= 10:
        return True
    training = [top for top in below if _says(_TRAINING, top)]
    if any(all(below[top]) for top in training) and any(_says(_SCORING, top) for top in below):
        return True
    if all(top.lower() in _SPLITS and all(ways) for top, ways in below.items()):
        return True
    return bool(training) and all(map(_is_split, below)) and (len(below) > 1 or len(holders) > 1)


def _is_split(name: str) -> bool:
    return _says(_TRAINING, name) or _says(_SCORING, name)


def _says(words: re.Pattern[str], name: str) -> bool:
    return bool(words.search(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def _splits(root: Path, below: Mapping[str, Collection[Place]]) -> InputError:
    """Names the folders to give instead: in each split, the one just above the classes."""
    homes = {
        top: root / os.path.commonpath([Path(top, *way[:-1]) for way in ways])
        for top, ways in below.items()
        if all(ways)
    }
    train = next((top for top in homes if _says(_TRAINING, top)), next(iter(homes), None))
    test = next((top for top in homes if top != train and _says(_SCORING, top)), None)
    remedy = f"Give {homes[train]} instead" if train else "Put each class's images in a folder named after it"
    remedy += f"; {homes[test]} can be data.test" if test else ""
    return InputError(
        f"{root} holds splits ({listed(below)}), not classes. {printable(remedy, 1000)}. If they are the "
        "classes after all, list them in data.classes.",
        public=_NO_CLASSES,
    )


def _files(folder: Path, above: frozenset[Path]) -> Iterator[Place]:
    """In natural order, following links but never in a circle, and without what systems hide."""
    if (real := folder.resolve()) in above:
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: natural_key(entry.name)):
        if entry.name.startswith(".") or entry.name.lower() in _CLUTTER:
            continue
        if entry.is_dir():
            yield from ((entry.name, *place) for place in _files(Path(entry.path), above | {real}))
        else:
            yield (entry.name,)
