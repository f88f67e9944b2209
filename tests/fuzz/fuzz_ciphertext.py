"""Fuzz the ciphertext checks: any bytes must be added or refused, in this process, without a crash.

    pip install atheris
    python tests/fuzz/fuzz_ciphertext.py -max_total_time=60

Random bytes never get past a ciphertext's compression, so the input is mostly read as edits to a real one:
to its envelope, to its compressed bytes, or to SEAL's fields in an uncompressed copy.
"""

import struct
import sys
import zlib
from contextlib import suppress

import atheris
import numpy as np

with atheris.instrument_imports(include=["unskew"]):
    from unskew.errors import BadMessage
    from unskew.kits import ckks_keys
    from unskew.protos.census_pb2 import Block
    from unskew.secagg.encrypted import ckks

SECRET = ckks_keys.new_secret()
PARAMETERS = ckks_keys.parameters_of(SECRET)
(GOOD,) = ckks.encrypt(SECRET, np.arange(100))
(PACKED,) = Block.FromString(GOOD).ciphertexts


def enveloped(ciphertext):
    return Block(sizes=[ckks.SLOTS], ciphertexts=[ciphertext], scale=ckks_keys.SCALE).SerializeToString()


def seal_object(body, compression=0):
    """SEAL's framing: magic, header size, version, compression, total size."""
    return PACKED[:5] + struct.pack("<BHQ", compression, 0, 16 + len(body)) + body


def plain_fields():
    """A ciphertext as SEAL writes it before compression, with every coefficient 1."""
    (real,) = (
        ckks_keys.require().ckks_vector_from(ckks_keys.require().context_from(PARAMETERS), GOOD).ciphertext()
    )
    words = 2 * 2 * ckks_keys.DEGREE
    fields = struct.pack("<4Q?QQQdQ", *real.parms_id(), True, 2, ckks_keys.DEGREE, 2, ckks_keys.SCALE, 1)
    return fields + seal_object(struct.pack("<Q", words) + np.ones(words, "<u8").tobytes())


def deflated(fields):
    return enveloped(seal_object(zlib.compress(fields, 1), compression=1))


FIELDS = plain_fields()


def edited(original, data):
    copy = bytearray(original)
    for _ in range(data.ConsumeIntInRange(0, 4)):
        reach = 128 if data.ConsumeBool() else len(copy)  # the sizes and flags are near the start
        copy[data.ConsumeIntInRange(0, reach - 1)] = data.ConsumeIntInRange(0, 255)
    if data.ConsumeBool():
        del copy[data.ConsumeIntInRange(0, 128 if data.ConsumeBool() else len(copy)) :]
    return bytes(copy)


def added(block):
    adder = ckks.Adder(PARAMETERS)
    adder.add([block])
    adder.add([GOOD])
    adder.add([block])
    return adder.total()


def one_input(raw):
    data = atheris.FuzzedDataProvider(raw)
    block = data.PickValueInList(
        [
            lambda: data.ConsumeBytes(len(raw)),
            lambda: edited(GOOD, data),
            lambda: enveloped(edited(PACKED, data)),
            lambda: deflated(edited(FIELDS, data)),
        ]
    )()
    with suppress(BadMessage):
        ckks.decrypt(SECRET, added(block), sites=3)


if __name__ == "__main__":
    added(deflated(FIELDS))  # unedited, it must pass, or the edits would test only the framing
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
