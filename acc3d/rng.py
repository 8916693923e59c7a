"""Random numbers as a function of a run's seed and position, so that checkpoints need no RNG state."""

import zlib
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import count

import numpy as np
import torch
from torch import Tensor


def _derive_seed(*key: object) -> int:
    entropy = [zlib.crc32(str(part).encode()) for part in key]
    return int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0])


def create_seeded_generator(*key: object) -> torch.Generator:
    return torch.Generator().manual_seed(_derive_seed(*key))


class SeededRng:
    """The RNG of one micro-batch, seeded by `key`. In distributed training, `shared_key` is equal on all processes."""

    def __init__(self, *key: object, shared_key: tuple[object, ...] | None = None) -> None:
        self.generator = create_seeded_generator(*key)
        self.shared_generator = self.generator if shared_key is None else create_seeded_generator("shared", *shared_key)

    def choose_branch(self, probability: float) -> bool:
        """Return True with `probability`, equally on all processes, which must compute the same loss terms."""
        return bool(torch.rand(1, generator=self.shared_generator) < probability)

    def sample_noise_like(self, x: Tensor) -> Tensor:
        if x.is_cuda:  # generating a large batch's noise on the CPU is slower than the update on the GPU
            device_generator = torch.Generator(x.device).manual_seed(int(self.sample_integers(0, 2**62, 1)))
            return torch.randn(x.shape, generator=device_generator, device=x.device)
        return torch.randn(x.shape, generator=self.generator).to(x.device)

    def create_noise_source(self, x: Tensor) -> Callable[..., Tensor]:
        """Return a denoiser's `noise` argument, for the batch size and the device of `x`."""
        return lambda *shape: self.sample_noise_like(x.new_empty(len(x), *shape))

    def create_shared_noise(self, x: Tensor) -> Callable[[], Callable[..., Tensor]]:
        """Return a factory of noise sources that all return the same sequence, as a consistency pair needs.

        Noise is sampled on first use. A guided evaluation, which must not be the first, gets it in both halves.
        """
        sample_noise, samples = self.create_noise_source(x), dict[int, Tensor]()

        def replay_noise(call_indices: Iterator[int], *shape: int) -> Tensor:
            if (index := next(call_indices)) not in samples:
                samples[index] = sample_noise(*shape)
            sample = samples[index]
            return sample if sample.shape[1:] == shape else sample.unsqueeze(1).expand(-1, *shape)

        return lambda: partial(replay_noise, count())

    def sample_integers(self, minimum: int, maximum: int, sample_count: int) -> Tensor:
        return torch.randint(minimum, maximum + 1, (sample_count,), generator=self.generator)

    def sample_bernoulli(self, probability: float, sample_count: int = 1) -> Tensor:
        return torch.rand(sample_count, generator=self.generator) < probability


@lru_cache(maxsize=4)
def _create_permutation(epoch_size: int, *key: object) -> Tensor:
    return torch.randperm(epoch_size, generator=create_seeded_generator(*key)).int()


def get_example_index(position: int, epoch_size: int, *key: object) -> int:
    """Return the example index at `position` in an infinite sequence of shuffled epochs of `epoch_size` examples."""
    epoch, offset = divmod(position, epoch_size)
    return int(_create_permutation(epoch_size, epoch, *key)[offset])
