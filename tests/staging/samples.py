"""Values for the tests of packing."""

import math

import torch

PACKED_DTYPES = [torch.bfloat16, torch.float16, torch.float8_e4m3fn]


def kv_like(shape, dtype, seed=0):
    """Gaussian values with a scale for each of 128 channels, and a few zeros."""
    generator, count = torch.Generator().manual_seed(seed), math.prod(shape)
    scales = (0.5 * torch.randn(128, generator=generator)).exp()
    values = torch.randn(count, generator=generator) * scales.repeat(count // 128 + 1)[:count]
    values[torch.rand(count, generator=generator) < 0.0005] = 0
    return values.to(torch.float8_e4m3fn if dtype == torch.uint8 else dtype).view(dtype).view(shape)


def every_pattern(dtype):
    """256 KiB with every bit pattern, among its nearest neighbours and then among any others."""
    count = (128 << 10) // dtype.itemsize
    ordered = torch.arange(count) * 256**dtype.itemsize // count
    shuffled = ordered[torch.randperm(count, generator=torch.Generator().manual_seed(0))]
    whole = torch.int16 if dtype.itemsize == 2 else torch.int8
    return torch.cat([ordered, shuffled]).to(whole).view(dtype)
