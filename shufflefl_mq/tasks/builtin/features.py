"""Image features that use no data: standardisation and the scattering transform (Bruna and Mallat, 2013)."""

import math
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, conv2d, layer_norm


def standardise_images(batch: Tensor) -> Tensor:
    """Flatten each sample to a vector of mean 0 and variance 1, using no statistic of other samples."""
    rows = batch.flatten(1).float()
    return layer_norm(rows, rows.shape[1:], eps=1e-8)


def compute_scattering(images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Compute orders 0, 1 and 2 of grey images `[n, h, w]`, as `[n, c, h / 2, w / 2]` with 1, 16 and 32 channels."""
    images = images.unsqueeze(1)
    fine = avg_pool2d(_compute_wavelet_modulus(images, scale=0, angle_count=8), 2)
    coarse = _compute_wavelet_modulus(images, scale=1, angle_count=8)
    # At half resolution the fine wavelets are the coarse ones, for a quarter of the work.
    second = _compute_wavelet_modulus(fine.flatten(0, 1).unsqueeze(1), scale=0, angle_count=4)
    second = second.reshape(len(images), -1, *fine.shape[2:])
    return avg_pool2d(images, 2), torch.cat([fine, coarse], 1), second


def apply_gaussian_pooling(maps: Tensor, grid_size: int) -> Tensor:
    """Average square `maps` with a Gaussian window at each point of a `grid_size` x `grid_size` grid."""
    side = maps.shape[-1]
    distance = (torch.arange(side) + 0.5) * grid_size / side - (torch.arange(grid_size) + 0.5).unsqueeze(1)
    window = torch.softmax(-(distance**2) / (2 * 0.4**2), 1)
    return maps.flatten(2) @ torch.kron(window, window).T


def _compute_wavelet_modulus(maps: Tensor, scale: int, angle_count: int) -> Tensor:
    wavelets = _create_morlet_wavelets(scale, angle_count)
    response = conv2d(maps, wavelets, stride=2**scale, padding=wavelets.shape[-1] // 2).square_()
    return (response[:, :angle_count] + response[:, angle_count:]).sqrt_()


@cache
def _create_morlet_wavelets(scale: int, angle_count: int) -> Tensor:
    """Return the real parts of the Morlet wavelets at every angle, then the imaginary parts."""
    width, frequency, slant, radius = 0.8 * 2**scale, 0.75 * math.pi / 2**scale, 4 / angle_count, 3 * 2**scale
    y, x = torch.meshgrid(2 * [torch.arange(-radius, radius + 1.0)], indexing="ij")
    angle = torch.arange(angle_count).reshape(-1, 1, 1, 1) * math.pi / angle_count
    along, across = x * angle.cos() + y * angle.sin(), y * angle.cos() - x * angle.sin()
    envelope = torch.exp(-(along**2 + (slant * across) ** 2) / (2 * width**2))
    envelope /= envelope.sum((2, 3), keepdim=True)
    wave = envelope * torch.exp(1j * frequency * along)
    # A wavelet sums to zero, so that flat regions give no response.
    wave -= envelope * wave.sum((2, 3), keepdim=True)
    return torch.cat([wave.real, wave.imag])
