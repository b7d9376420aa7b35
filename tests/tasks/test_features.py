import math

import pytest
import torch

from shufflefl_mq.tasks.builtin.features import apply_gaussian_pooling, compute_scattering


@pytest.mark.parametrize("scale", [0, 1])
@pytest.mark.parametrize("angle", range(8))
def test_a_wave_excites_the_channel_of_its_angle_and_scale(scale, angle):
    y, x = torch.meshgrid(2 * [torch.arange(28.0)], indexing="ij")
    along = x * math.cos(angle * math.pi / 8) + y * math.sin(angle * math.pi / 8)
    _, first, _ = compute_scattering(torch.cos(0.75 * math.pi / 2**scale * along)[None])
    assert first[0, :, 4:10, 4:10].mean((1, 2)).argmax() == 8 * scale + angle


def test_a_flat_region_excites_nothing():
    _, first, second = compute_scattering(torch.ones(1, 28, 28))
    assert first[..., 6:8, 6:8].max() < 1e-5
    assert second[..., 6:8, 6:8].max() < 1e-5


def test_pooled_features_barely_move_when_the_image_shifts():
    image = torch.zeros(28, 28)
    image[6:20, 6:20] = torch.rand(14, 14, generator=torch.Generator().manual_seed(0))
    pair = torch.stack([image, image.roll(1, 1)])
    pooled = apply_gaussian_pooling(compute_scattering(pair)[1], grid_size=7)
    assert (pooled[0] - pooled[1]).norm() / pooled[0].norm() < 0.4 * (pair[0] - pair[1]).norm() / image.norm()
