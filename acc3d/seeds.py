"""Any integer is a valid seed. These functions map it into the range that each library's generators accept."""

import hashlib


def to_torch_seed(seed: int) -> int:
    """Return a seed in [0, 2^64): PyTorch's own mapping of `seed` if PyTorch accepts it, else a hash of `seed`."""
    if -(2**63) <= seed < 2**64:
        return seed % 2**64
    return int.from_bytes(hashlib.sha256(hex(seed).encode()).digest()[:8])


def to_numpy_seed(seed: int) -> int:
    """Return a non-negative seed. NumPy accepts integers of any size, so only a negative `seed` changes."""
    return seed if seed >= 0 else to_torch_seed(seed)
