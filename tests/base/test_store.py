"""What a site and the server keep between restarts."""

import pytest

from unskew.base.store import FolderStore
from unskew.errors import InputError


def spoilings(whole):
    yield from (whole[:length] for length in range(len(whole)))
    yield from (whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole)))
    yield from (bytes(len(whole)), whole + b"\0")


def test_every_cut_and_flipped_bit_is_noticed(tmp_path):
    store = FolderStore(tmp_path)
    store["a/b"] = b"a roster"
    (file,) = tmp_path.iterdir()
    for spoilt in spoilings(file.read_bytes()):
        file.write_bytes(spoilt)
        with pytest.raises(InputError, match=f"{file.name} is damaged"):
            store.get("a/b")


def test_what_can_be_made_again_is_dropped(tmp_path, caplog):
    store = FolderStore(tmp_path, expendable=["model"])
    store["model"] = b"weights"
    next(tmp_path.iterdir()).write_bytes(b"")
    assert store.get("model") is None and "model" not in store and "is damaged" in caplog.text
