"""The CKKS key that the sites' kits share, and the bare parameters in the server's."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from unskew.errors import InputError

# 109 bits is the most that SEAL allows for 128-bit security at this degree. The last prime carries no
# data, so a slot holds about 2^47 either way: room for the limbs of 2^14 sites.
DEGREE = 4096
PRIME_BITS = (40, 40, 29)
SCALE = 2.0**32


def require() -> Any:
    """TenSEAL, or a refusal: there is no fallback to sums in clear."""
    try:
        import tenseal
    except ImportError as error:
        raise InputError(
            f"TenSEAL cannot be imported ({error}), and counts are never sent without it. "
            "Install it: pip install tenseal",
            public="TenSEAL is not installed",
        ) from None
    return tenseal


def new_secret() -> bytes:
    tenseal = require()
    context = tenseal.context(
        tenseal.SCHEME_TYPE.CKKS,
        DEGREE,
        coeff_mod_bit_sizes=list(PRIME_BITS),
        encryption_type=tenseal.ENCRYPTION_TYPE.SYMMETRIC,
        n_threads=1,
    )
    context.global_scale = SCALE
    return _serialize(context, with_secret=True)


def parameters_of(secret: bytes) -> bytes:
    """Enough to add ciphertexts, and not to make or read one."""
    return _serialize(context_of(secret), with_secret=False)


def _serialize(context: Any, *, with_secret: bool) -> bytes:
    return bytes(
        context.serialize(
            save_public_key=False, save_secret_key=with_secret, save_galois_keys=False, save_relin_keys=False
        )
    )


@lru_cache(maxsize=4)
def context_of(serialized: bytes) -> Any:
    """Whatever takes part calls this as it starts, and so does not fail once the others have begun."""
    tenseal = require()
    try:
        return tenseal.context_from(serialized, n_threads=1)
    except (RuntimeError, ValueError) as error:
        raise InputError(
            f"TenSEAL {tenseal.__version__} cannot read the kit's CKKS key ({error}); it reads none that"
            " 0.3.16 or an older one made. Have the keys reissued, with `unskew provision --rotate`.",
            public="its TenSEAL cannot read the kit's CKKS key",
        ) from None
