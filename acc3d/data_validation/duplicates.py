"""Detection of near-duplicate view sets, independent of image size and layout."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.spatial import KDTree

from acc3d.data.example import Example

THUMBNAIL_SIZE = 8
SIGNATURE_VIEW_COUNT = 4  # the first views of a rig; Era3D's other two mostly mirror them
NEIGHBOR_COUNT = 8  # each view set is compared with this many nearest neighbors in mean color
RELATIVE_TOLERANCE = 0.03  # the maximum L1 distance between duplicates, as a fraction of their distance from white

Signature = NDArray[np.uint8]


def compute_signature(example: Example, views: list[Image.Image]) -> Signature:
    """Return thumbnails (modality, view, pixel, 3) of `views`, the decoded view files, as differences from white."""
    thumbnails = 255 - example.preprocess_views(views, THUMBNAIL_SIZE)
    return thumbnails.reshape(len(example.layout.modalities), len(example.rig.cameras), -1, 3)[:, :SIGNATURE_VIEW_COUNT]


def find_duplicates(signatures: Sequence[Signature], others: Sequence[Signature]) -> Iterator[tuple[int, int]]:
    """Yield the index pairs of near-duplicates in `signatures` and `others`.

    A large duplicate group yields a subset of its pairs. Only the modalities and views that all have are compared.
    """
    if not (signatures and others):
        return
    modality_count, view_count = np.min([signature.shape[:2] for signature in (*signatures, *others)], axis=0)
    signatures = [signature[-modality_count:, :view_count] for signature in signatures]
    others = [signature[-modality_count:, :view_count] for signature in others]
    tree = KDTree([signature.mean(2).ravel() for signature in others])
    for index, signature in enumerate(signatures):
        _, neighbor_indices = tree.query(signature.mean(2).ravel(), NEIGHBOR_COUNT, p=np.inf, distance_upper_bound=3)
        for other_index in neighbor_indices:
            if other_index < len(others):
                distances = np.abs(signature.astype(int) - others[other_index]).sum((1, 2, 3))
                if (distances <= RELATIVE_TOLERANCE * signature.sum((1, 2, 3))).all() and signature.any():
                    yield index, int(other_index)
