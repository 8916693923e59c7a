"""An initial estimate of an object's 12 images, by silhouette inflation of its cutout."""

import torch
from torch import Tensor
from torch.nn import functional

from acc3d.cameras import ROTATIONS, VIEWS, encode_normals


def _compute_chord_product(mask: Tensor) -> Tensor:
    """Return the product of each pixel's distances to the two ends of its horizontal run in `mask`.

    It is the squared height of the circle whose diameter is the run.
    """
    columns = torch.arange(mask.shape[-1])

    def compute_left_distance(foreground: Tensor) -> Tensor:
        return columns - torch.where(foreground, -1, columns).cummax(-1).values - 0.5

    return compute_left_distance(mask) * compute_left_distance(mask.flip(-1)).flip(-1) * mask


def _compute_squared_height(mask: Tensor) -> Tensor:
    """Return the squared height (S, S) in pixels². A disk inflates to a sphere, and a bar to a cylinder."""
    squared_height = torch.minimum(_compute_chord_product(mask), _compute_chord_product(mask.T).T)[None]
    for _ in range(2):
        squared_height = functional.avg_pool2d(squared_height, 3, stride=1, padding=1)
    return squared_height[0]


def inflate_cutout(cutout: Tensor) -> Tensor:
    """Render the 12 images (12, S, S, 3), on white, of the solid inflated from an RGBA `cutout` (S, S, 4) in [0, 1]."""
    image_size, alpha = len(cutout), cutout[..., 3]
    mask = alpha > 0.5
    squared_height = _compute_squared_height(mask)
    height = squared_height.sqrt().clamp(min=0.75) * mask
    row_gradient, column_gradient = torch.gradient(squared_height / 2)

    # Sample every ray of one row, (view, column, depth), front to back. All rows use these positions.
    rotations, offsets = torch.tensor(ROTATIONS, dtype=torch.float32), torch.arange(image_size) + 0.5 - image_size / 2
    x, z = (
        rotations[:, 0, i, None, None] * offsets[:, None] - rotations[:, 2, i, None, None] * offsets for i in (0, 2)
    )
    columns = (x + image_size / 2).floor().long()
    z = z.masked_fill((columns < 0) | (columns >= image_size), image_size)
    columns = columns.clamp(0, image_size - 1)
    is_covered, hit_depth = (z.abs() < height[:, columns]).max(dim=-1)  # (row, view, column)

    sample_index = torch.arange(len(VIEWS))[:, None], torch.arange(image_size), hit_depth
    hit_pixel = torch.arange(image_size)[:, None, None], columns[sample_index]
    normals = functional.normalize(
        torch.stack(
            [
                -column_gradient[hit_pixel],
                row_gradient[hit_pixel],
                z[sample_index].clamp(-height[hit_pixel], height[hit_pixel]),
            ],
            -1,
        ),
        dim=-1,
    )
    coverage = is_covered.float()
    coverage[:, VIEWS.index("front")], coverage[:, VIEWS.index("back")] = alpha, alpha.flip(-1)
    images = [1 + (rgb - 1) * coverage[..., None] for rgb in (encode_normals(normals), cutout[..., :3][hit_pixel])]
    return torch.cat(images, dim=1).transpose(0, 1)
