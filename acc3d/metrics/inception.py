"""The standard FID network: Inception-v3 of 2015-12-05, from a weights file that the user supplies."""

import shlex
from pathlib import Path
from pickle import UnpicklingError

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from acc3d.errors import Acc3DError
from acc3d.models.checkpoint_loading import wrap_load_errors

CLASS_COUNT = 1008  # later Inception checkpoints have 1000 classes, and yield different scores
LEGACY_HEADER = b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19."  # the pickled magic number of torch's non-zip format
CONVERSION_SCRIPT = 'import sys, torch; torch.save(torch.load(sys.argv[1], "cpu", weights_only=False), sys.argv[2])'

# A block concatenates its branches along the channel axis, and a branch is a sequence of layers. "a|b" applies both
# layers and concatenates their outputs. Suffixes: "-" means no padding, "/" means stride 2 and no padding.
STEM = "Conv2d_1a_3x3/ Conv2d_2a_3x3- Conv2d_2b_3x3 max/ Conv2d_3b_1x1 Conv2d_4a_3x3- max/"
BLOCK_A = ("1x1", "5x5_1 5x5_2", "3x3dbl_1 3x3dbl_2 3x3dbl_3", "mean _pool")
BLOCK_B = ("3x3/", "3x3dbl_1 3x3dbl_2 3x3dbl_3/", "max/")
BLOCK_C = ("1x1", "7x7_1 7x7_2 7x7_3", "7x7dbl_1 7x7dbl_2 7x7dbl_3 7x7dbl_4 7x7dbl_5", "mean _pool")
BLOCK_D = ("3x3_1 3x3_2/", "7x7x3_1 7x7x3_2 7x7x3_3 7x7x3_4/", "max/")
BLOCK_E = ("1x1", "3x3_1 3x3_2a|3x3_2b", "3x3dbl_1 3x3dbl_2 3x3dbl_3a|3x3dbl_3b")
BLOCKS = {
    "5b": BLOCK_A,
    "5c": BLOCK_A,
    "5d": BLOCK_A,
    "6a": BLOCK_B,
    "6b": BLOCK_C,
    "6c": BLOCK_C,
    "6d": BLOCK_C,
    "6e": BLOCK_C,
    "7a": BLOCK_D,
}
BLOCKS |= {"7b": (*BLOCK_E, "mean _pool"), "7c": (*BLOCK_E, "max _pool")}


def _describe_unreadable_file(path: Path) -> str:
    with path.open("rb") as file:
        is_legacy_format = file.read(len(LEGACY_HEADER)) == LEGACY_HEADER
    if not is_legacy_format:
        return f"{path} is not a file of plain tensors"
    return (
        f"{path} has the format of PyTorch before 1.6, which torch {torch.__version__} cannot read safely. "
        "Convert it only if you trust it, since that runs any code in it, and pass --inception converted.pth:\n"
        f"  python -c {shlex.quote(CONVERSION_SCRIPT)} {shlex.quote(str(path))} converted.pth"
    )


class Inception:
    def __init__(self, path: Path, device: torch.device) -> None:
        self.path = path
        try:
            with wrap_load_errors(path):
                is_safetensors = path.suffix == ".safetensors"
                weights = load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
                self.weights = {name: value.float().to(device) for name, value in dict(weights).items()}
                class_count = len(self.weights["fc.weight"])
        except (UnpicklingError, EOFError, AttributeError):
            raise Acc3DError(_describe_unreadable_file(path)) from None
        if class_count != CLASS_COUNT:
            raise Acc3DError(f"{path} has {class_count} classes, but the standard FID network has {CLASS_COUNT}")

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return pooled features and bias-free logits (as the Inception Score uses) of images `x` in [0, 1]."""
        x = 2 * functional.interpolate(x, 299, mode="bilinear") - 1
        with wrap_load_errors(self.path):
            x = self._apply_branch(x, "", STEM)
            for name, branches in BLOCKS.items():
                x = torch.cat([self._apply_branch(x, f"Mixed_{name}.branch", branch) for branch in branches], dim=1)
            features = x.mean(dim=(2, 3))
            return features, features @ self.weights["fc.weight"].T

    def _apply_branch(self, x: Tensor, prefix: str, branch: str) -> Tensor:
        for layer_group in branch.split():
            x = torch.cat([self._apply_layer(x, prefix, layer) for layer in layer_group.split("|")], dim=1)
        return x

    def _apply_layer(self, x: Tensor, prefix: str, layer: str) -> Tensor:
        name, stride = layer.rstrip("/-"), 1 + layer.endswith("/")
        is_padded = int(name == layer)
        if name == "max":
            return functional.max_pool2d(x, 3, stride, is_padded)
        if name == "mean":
            return functional.avg_pool2d(x, 3, stride, is_padded, count_include_pad=False)
        kernel = self.weights[f"{prefix}{name}.conv.weight"]
        x = functional.conv2d(
            x, kernel, None, stride, [is_padded * (kernel_size // 2) for kernel_size in kernel.shape[2:]]
        )
        tensor_names = ("running_mean", "running_var", "weight", "bias")
        mean, variance, weight, bias = (
            self.weights[f"{prefix}{name}.bn.{tensor_name}"] for tensor_name in tensor_names
        )
        return functional.batch_norm(x, mean, variance, weight, bias, eps=1e-3).relu()
