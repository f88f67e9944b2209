"""Words, such as class names, as tokens that the server can compare but not read."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from unskew.base.text import printable
from unskew.errors import BadMessage, InputError
from unskew.secagg.masks import derive_key
from unskew.secagg.survey import MAX_WORD_BYTES, MAX_WORDS

_TAG = 16
_PADDING = 128  # so all words of up to 126 bytes look alike
_SIZES = frozenset(range(_TAG + _PADDING, _TAG + 2 + MAX_WORD_BYTES + _PADDING, _PADDING))


@lru_cache(maxsize=4)
def label_key(group_secret: bytes, run_id: str) -> bytes:
    return derive_key(group_secret, b"labels", run_id.encode(), length=64)


def to_tokens(key: bytes, words: Iterable[str]) -> list[bytes]:
    """Sorted, distinct AES-SIV encryptions. A plain hash would not do, because labels can be guessed."""
    distinct = set(words)
    if len(distinct) > MAX_WORDS:
        message = f"has more than {MAX_WORDS:,} distinct labels and categories"
        raise InputError(f"The data {message}. Leave out ids and free text.", public=f"its data {message}")
    cipher = AESSIV(key)
    return sorted(cipher.encrypt(_padded(word), None) for word in distinct)


@lru_cache(maxsize=2)  # the sites of a simulation all read the same union
def to_words(key: bytes, tokens: tuple[bytes, ...]) -> tuple[str, ...]:
    cipher = AESSIV(key)
    try:
        return tuple(_unpadded(cipher.decrypt(token, None)) for token in tokens)
    except (InvalidTag, ValueError):
        raise BadMessage("a label token cannot be decrypted") from None


def placeholder(token: bytes) -> str:
    """The token's tag, which is a keyed hash of the word."""
    return token[:_TAG].hex()


def check_tokens(tokens: Sequence[bytes]) -> None:
    if len(tokens) > MAX_WORDS:
        raise BadMessage(f"there are more than {MAX_WORDS:,} label tokens")
    if any(len(token) not in _SIZES for token in tokens):
        raise BadMessage("a label token has the wrong size")


def _padded(word: str) -> bytes:
    text = word.encode(errors="surrogatepass")
    if len(text) > MAX_WORD_BYTES:
        raise InputError(
            f"The label or category '{printable(word, 40)}' is over {MAX_WORD_BYTES} bytes. Shorten it.",
            public="a label or category is too long",
        )
    framed = len(text).to_bytes(2, "big") + text
    return framed + bytes(-len(framed) % _PADDING)


def _unpadded(framed: bytes) -> str:
    size = int.from_bytes(framed[:2], "big")
    word = framed[2 : 2 + size].decode(errors="surrogatepass")
    if size > MAX_WORD_BYTES or _padded(word) != framed:
        raise ValueError("a second spelling would put one word in the union twice")
    return word
