"""The fixed features of `scattering`."""

import numpy as np
import pytest
import torch
from scipy.signal import correlate2d
from support import lab

from unskew import Job, simulate
from unskew.errors import InputError
from unskew.models.scattering import Scattering, scattering


def test_an_edge_map_is_the_modulus_of_a_morlet_wavelet_s_response():
    image, (y, x) = np.random.default_rng(0).normal(size=(12, 12)), np.mgrid[-3:4, -3:4]
    envelope, wave = np.exp(-(x**2 + y**2 / 4) / 1.28), np.exp(0.75j * np.pi * x)
    wavelet = envelope * (wave - np.average(wave, weights=envelope)) / envelope.sum()
    expected = abs(correlate2d(np.pad(image, 3, "edge"), wavelet, "valid"))
    np.testing.assert_allclose(
        Scattering(1)._edges(torch.tensor(image).float()[None, None])[0, 0], expected, atol=1e-5
    )


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 64, 50), (2, 9, 16)])
def test_only_the_last_layer_trains_and_no_row_touches_another(shape):
    model, batch = scattering(shape, 5), torch.randn(3, *shape)
    assert len(model.state_dict()) == 2 and model(batch).shape == (3, 5)
    torch.testing.assert_close(model(batch)[1:2], model(batch[1:2]))


def test_a_tiny_image_is_refused():
    with pytest.raises(InputError, match="7x20"):
        scattering((1, 7, 20), 2)


def test_a_private_run_learns_from_images(tmp_path):
    x, y = lab.images((400, 400, 400), 0)
    np.savez(tmp_path / "rows.npz", x=x, y=y)
    table = {
        "data": {"source": "rows.npz"},
        "model": {"name": "auto"},
        "simulation": {"sites": 3},
        "rounds": 20,
    }
    result = simulate(
        Job.from_table(table | {"privacy": {"epsilon": 8}}, tmp_path), tmp_path / "run", report=False
    )
    assert result["model"] == "scattering" and result["accuracy"] > 0.8
    assert list(result["privacy"]["census_noise"]) == ["classes", "counts", "pixels"]
