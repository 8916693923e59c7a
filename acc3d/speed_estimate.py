"""A rough estimate of the full-size model's time on this CPU, from a measurement of a fraction of a second."""

import timeit

import torch

from acc3d.devices import get_default_dtype

MATRIX_SIZE, REPEAT_COUNT = 1024, 4
# One image takes as long as this many operations of a float32 matrix product: 230 s where those reach 140 GFLOPS.
EQUIVALENT_FLOP_COUNT = 32e12
BFLOAT16_SPEEDUP = 2.5  # assumed: a processor with bfloat16 has not been measured


def estimate_full_size_seconds() -> float:
    """Return about how long `--model acc3d` takes to sample and decode one image on this CPU, with its threads."""
    matrix = torch.ones(MATRIX_SIZE, MATRIX_SIZE)
    product_seconds = min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=REPEAT_COUNT))
    float32_seconds = product_seconds * EQUIVALENT_FLOP_COUNT / (2 * MATRIX_SIZE**3)
    return float32_seconds / (BFLOAT16_SPEEDUP if get_default_dtype(torch.device("cpu")) == torch.bfloat16 else 1)
