"""The encoding of a text file. Misread letters would make other categories than the other sites have."""

from __future__ import annotations

import logging
import math
import re
from contextlib import suppress

from unskew.base.text import printable
from unskew.data.schema import TrainedSpec, trained_columns
from unskew.data.spec import DataSpec
from unskew.data.tables.cells import Unsettled
from unskew.errors import InputError

log = logging.getLogger(__name__)

_ENCODINGS = (*(f"cp125{n}" for n in "210345678"), "cp932", "gb18030", "big5", "cp949", "koi8_r", "mac_roman")
_ALPHABETS = ("äöüßé", "àâçéèêëîïôûùüœ", "áéíóúüñ", "áàâãçéêíóôõú", "àèéìòù", "åäöé", "æøåé")
_SIGNS = "µ°±²³€£§×·«»–—“”‘’…´ºª®©™\xa0"
_ODD_WORD = re.compile(rb"(?<![A-Za-z])[A-Za-z]*+[\x80-\xff][A-Za-z\x80-\xff]*")


def as_utf8(data: bytes, spec: DataSpec, source: str) -> bytes:
    with suppress(UnicodeDecodeError):  # the library would take some valid UTF-8 for another encoding
        if b"\0" not in data[: data.find(b"\n")] and (data.isascii() or data.decode()):
            return data
    from charset_normalizer import from_bytes

    if encoding := spec.encoding or _spelling_known_names(data, spec):
        match = from_bytes(data, cp_isolation=["utf_16", encoding], threshold=math.inf).best()
    else:  # Windows-1252 is by far the likeliest, and too like its neighbours to win among them
        match = from_bytes(data, cp_isolation=["cp1252"], threshold=0.1).best() or from_bytes(data).best()
    if match is None:
        raise InputError(
            f"{source} is not a text file{f' in {spec.encoding}' if spec.encoding else ''}, a workbook or "
            "Parquet. If it is text, set data.encoding, or save it as UTF-8.",
            public="its data file is of no known format",
        )
    if not (encoding or match.encoding.startswith(("utf", "ascii"))):
        _check_guess(match.encoding, data, spec, source)
    return str(match).encode()


def _check_guess(encoding: str, data: bytes, spec: DataSpec, source: str) -> None:
    """A table's model that knows only plain letters has no use for any others."""
    words = set(_ODD_WORD.findall(data[:2_000_000]))
    is_western = encoding == "cp1252" and all(_is_western(own.decode(encoding, "replace")) for own in words)
    if spec.detect and not (is_western or (isinstance(spec, TrainedSpec) and not spec.text)):
        raise Unsettled(
            f'{source} is not in UTF-8, and may be in {encoding}. If so, set data.encoding = "{encoding}"; '
            "or save it as UTF-8.",
            public="the job needs data.encoding",
            guess={"encoding": encoding},
            why="a guess; check that the names in this file are spelt right",
        )
    log.info("%s is read as %s.", printable(source), encoding)


def _is_western(word: str) -> bool:
    """Whether one language of Western Europe could have it. Other alphabets come out as a jumble."""
    letters = {letter for letter in word.lower() if not letter.isascii()} - set(_SIGNS)
    is_jumble = re.search(r"[^\x00-\x7f]{4}|[a-z]{2}[³£]|[²³£][a-z]{2}|[a-z]±[a-z]", word)
    return not is_jumble and any(letters <= set(alphabet) for alphabet in _ALPHABETS)


def _spelling_known_names(data: bytes, spec: DataSpec) -> str | None:
    """The one that spells most of the job's or the model's names. A few rows are too little to guess from."""
    names = [name for c in trained_columns(spec).values() for name in (c.name, *getattr(c, "categories", ()))]
    told = (*spec.target_columns, *spec.use, *spec.ignore, *spec.categorical, *(spec.classes or ()))
    names = [name for name in (*names, *told, *spec.relabel) if not name.isascii()]
    texts = {each: data[:100_000].decode(each, "replace") for each in _ENCODINGS} if names else {}
    found = {each: sum(name in text for name in names[:1_000]) for each, text in texts.items()}
    return max((each for each in found if found[each]), key=found.__getitem__, default=None)
