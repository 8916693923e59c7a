"""The hash that identifies a model's weights in stored results."""

import hashlib
from collections.abc import Iterable

import torch


def hash_weights(components: Iterable[object]) -> str:
    """Return a truncated SHA-256 of every tensor of the `nn.Module`s among `components`."""
    digest = hashlib.sha256()
    for component in components:
        for tensor in component.state_dict().values() if isinstance(component, torch.nn.Module) else ():
            digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]
