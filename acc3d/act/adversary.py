"""ACT's own discriminators as the adversary of its objective, with optional augmentation."""

import torch
from torch import Tensor, nn

from acc3d.act.config import ImageTrainingConfig
from acc3d.diffusion.denoiser import Condition, Denoiser, Latents
from acc3d.objectives.act import Adversary, CommonActConfig
from acc3d.objectives.config import StageConfig
from acc3d.objectives.optimizers import build_optimizers
from acc3d.rng import SeededRng

DISCRIMINATOR_MOMENTUM = 0.5  # with Muon. It is low because the generator's distribution is non-stationary


class ImageAdversary(Adversary):
    """`module` maps (images, time input, class labels) to logits. Its time input is that of `generator`."""

    def __init__(self, module: nn.Module, generator: Denoiser, config: ImageTrainingConfig) -> None:
        super().__init__(module, config.augment)
        self.schedule, self.parameterization, self.config = generator.schedule, generator.parameterization, config

    def build_optimizers(self, settings: CommonActConfig) -> list[torch.optim.Optimizer]:
        if self.config.discriminator.optimizer == "radam":
            return super().build_optimizers(settings)
        muon_settings = StageConfig(optimizer="muon", learning_rate=settings.discriminator_rate, weight_decay=0.0)
        optimizers = build_optimizers(self.module, muon_settings)
        for group in (group for optimizer in optimizers for group in optimizer.param_groups):
            group |= (
                {"betas": (DISCRIMINATOR_MOMENTUM, 0.99)} if "betas" in group else {"momentum": DISCRIMINATOR_MOMENTUM}
            )
        return optimizers

    def prepare_input(self, x0: Latents, x_t: Latents, t: Tensor, rng: SeededRng) -> Tensor:
        images = x0[:, 0]
        if self.config.discriminator.conditional:
            scaled_x_t, _ = self.parameterization.prepare_input(self.schedule, x_t[:, 0], t)
            images = torch.cat([images, scaled_x_t], dim=1)
        return self._augment_images(images, rng)

    def compute_logits(self, inputs: Tensor, t: Tensor, condition: Condition, rng: SeededRng) -> Tensor:
        _, time_input = self.parameterization.prepare_input(self.schedule, t, t)  # it depends only on `t`
        return self.module(inputs, time_input, condition.get("class_labels"))
