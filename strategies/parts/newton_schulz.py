"""Evening out a matrix's singular values, as the Muon optimiser does (Jordan et al. 2024)."""

from __future__ import annotations

from unskew.base.lazy import torch

# A quintic whose repeated use sends every singular value in (0, 1] near to 1.
_QUINTIC = (3.4445, -4.7750, 2.0315)


def orthogonalised(matrix: torch.Tensor, steps: int = 5) -> torch.Tensor:
    """[m, n] with the same singular vectors, and singular values of about 1, by Newton-Schulz steps."""
    tall, (a, b, c) = matrix.shape[0] > matrix.shape[1], _QUINTIC
    x = matrix.T if tall else matrix
    x = x / x.abs().max().clamp(min=1e-30)  # or the norm of huge or tiny values would leave float32
    x = x / x.norm().clamp(min=1e-30)
    for _ in range(steps):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.T if tall else x
