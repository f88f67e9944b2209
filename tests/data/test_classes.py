"""Where class names come from: a folder's shape, and the Datasets inside wrappers."""

import pytest
from support.data_files import image_folder

from unskew.data.read import read_data
from unskew.data.spec import DataSpec
from unskew.errors import InputError

SPEC = DataSpec(image_size=8)


def tree(root, folders):
    return image_folder(root, dict.fromkeys(folders.split(), (9, 9, 9)), each=2)


@pytest.mark.parametrize(
    ("folders", "train", "test"),
    [
        ("training_set/cat training_set/dog test_set/cat test_set/dog", "training_set", "test_set"),
        ("train/cat train/dog test", "train", None),
        ("TrainData/cat TrainData/dog ValData/cat single_prediction", "TrainData", "ValData"),
        ("seg_train/seg_train/a seg_train/seg_train/b seg_pred/seg_pred", None, None),
        ("x_train/x_train/a x_train/x_train/b x_test/x_test/a", "x_train/x_train", "x_test/x_test"),
        ("lernen/hund lernen/katze pruefen/hund pruefen/katze", "lernen", None),
        ("train/cat", "train", None),
    ],
)
def test_splits_are_not_taken_for_classes(tmp_path, caplog, folders, train, test):
    root = tree(tmp_path, folders)
    if train is None:  # neither shape nor names decide, so it is said aloud
        read_data(root, SPEC)
        assert "the classes are its top folders" in caplog.text
        return
    with pytest.raises(InputError, match="holds splits") as caught:
        read_data(root, SPEC)
    assert f"Give {root / train} instead" in str(caught.value)
    assert test is None or f"{root / test} can be data.test" in str(caught.value)


def test_flat_splits_have_no_classes(tmp_path):
    with pytest.raises(InputError, match="Put each class's images in a folder"):
        read_data(tree(tmp_path, "train test1"), SPEC)


@pytest.mark.parametrize(
    "folders",
    [
        "car train",
        "car train test_tube",
        "car/saloon car/van train/steam train/diesel",
        "ill/p1 ill/p2 well/p3",
        "ill/images ill/masks well/images well/masks",
        "negative_test/p1 positive_test/p2",
        "cat/train cat/test dog/train dog/test",
    ],
)
def test_classes_may_have_folders_within_and_names_like_splits(tmp_path, folders):
    tops = sorted({folder.split("/")[0] for folder in folders.split()})
    assert list(read_data(tree(tmp_path, folders), SPEC).class_counts()) == tops


def test_listed_classes_take_the_top_folders(tmp_path, caplog):
    root = tree(tmp_path, "benign/40X benign/100X malignant/40X malignant/100X")
    with pytest.raises(InputError, match=r"data\.classes"):
        read_data(root, SPEC)
    spec = DataSpec(classes=["Benign", "malignant"])
    assert list(read_data(root, spec).class_counts().values()) == [4, 4]
    assert not caplog.text


WRAPPERS = """
import torch
from pathlib import Path
from torch.utils.data import ConcatDataset, Dataset, Subset, random_split
from torchvision import datasets, transforms

def folder(name, **options):
    return datasets.ImageFolder(Path(__file__).parent / name, transforms.ToTensor(), **options)

class Wrapper(Dataset):
    def __init__(self, inner, change=int):
        self.inner, self.change = inner, change
    def __len__(self):
        return len(self.inner)
    def __getitem__(self, index):
        x, y = self.inner[index]
        return x[:, :4, :4], self.change(y)

subset = lambda: Subset(folder("b"), torch.tensor([3, 0]))
nested = lambda: Wrapper(Subset(Subset(folder("a"), [3, 2, 0]), [-1, 0]))
joined = lambda: ConcatDataset([Subset(folder("a"), [0, 2]), folder("b")])
tensor = lambda: folder("a", target_transform=torch.tensor)
swapped = lambda: Wrapper(folder("a"), lambda y: 1 - y)
transformed = lambda: folder("a", target_transform=lambda y: 1 - y)
"""


@pytest.fixture(scope="module")
def wrappers(tmp_path_factory):
    root = tmp_path_factory.mktemp("wrappers")
    tree(root / "a", "cat dog"), tree(root / "b", "dog fox")
    (root / "wrapped_pets.py").write_text(WRAPPERS)
    return root / "wrapped_pets.py"


@pytest.mark.parametrize(
    ("factory", "verbatim", "labels"),
    [
        ("subset", False, "fox dog"),
        ("subset", True, "1 0"),
        ("nested", False, "cat dog"),
        ("joined", False, "cat dog dog dog fox fox"),
        ("tensor", False, "cat cat dog dog"),
        ("swapped", False, "1 1 0 0"),
        ("transformed", False, "1 1 0 0"),
    ],
)
def test_names_are_found_behind_wrappers_unless_the_labels_changed(
    wrappers, caplog, factory, verbatim, labels
):
    source = f"{wrappers}:{factory}"
    assert read_data(source, DataSpec(verbatim=verbatim), allow=[source]).labels.tolist() == labels.split()
    assert ("stay numbers" in caplog.text) == (factory in ("swapped", "transformed"))


def test_a_class_of_unreadable_images_is_not_lost(tmp_path):
    (fox := tree(tmp_path, "cat dog") / "fox").mkdir()
    (fox / "IMG_1.HEIC").touch()
    with pytest.raises(InputError, match=r"images in fox .* such as IMG_1\.HEIC"):
        read_data(tmp_path, SPEC)


@pytest.mark.parametrize(
    ("name", "returned", "said"),
    [
        ("loader", "DataLoader(TensorDataset(x, y))", "Return its `dataset`"),
        ("pair", "x, y", "TensorDataset(x, y)"),
        ("pictures", "[(Image.new('L', (4, 4)), 0)]", "ToTensor"),
        ("triples", "TensorDataset(x, y, y)", "an item has 3 parts"),
    ],
)
def test_what_is_not_a_dataset_of_pairs_gets_its_remedy(tmp_path, caplog, name, returned, said):
    (file := tmp_path / f"form_{name}.py").write_text(
        "import torch\nfrom PIL import Image\nfrom torch.utils.data import DataLoader, TensorDataset\n"
        f"x, y = torch.ones(6, 4), torch.arange(6) % 2\ndef make():\n    return {returned}\n"
    )
    try:
        read_data(f"{file}:make", SPEC, allow=[f"{file}:make"])
    except InputError as error:
        assert said in str(error)
    else:
        assert said in caplog.text
