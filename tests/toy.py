"""Test doubles for the UNet and its data: each of an object's 12 images is a point of a 2-D Gaussian mixture."""

from functools import cache

import torch
from accelerate import Accelerator
from diffusers import DDIMScheduler
from diffusers.models.embeddings import get_timestep_embedding
from torch import nn
from torch.nn.functional import silu

from acc3d.backbones.cross_domain import CrossDomainBackbone
from acc3d.diffusion.denoiser import Denoiser
from acc3d.diffusion.noise import create_noise_source
from acc3d.diffusion.parameterization import VelocityPrediction
from acc3d.diffusion.samplers import Sampler
from acc3d.diffusion.schedule import DiscreteSchedule
from acc3d.models.unet import UNetOutput
from acc3d.objectives.context import Batch, ObjectiveContext
from acc3d.objectives.teacher import TeacherConfig, TeacherObjective
from acc3d.rigs.era3d import ERA3D_RIG
from acc3d.training.loop import run_updates

ANGLES = torch.arange(8) * torch.pi / 4
MODES, MODE_STD = 1.4 * torch.stack([ANGLES.cos(), ANGLES.sin()], dim=1), 0.05
SCHEDULE = DiscreteSchedule.from_scheduler(
    DDIMScheduler(beta_start=0.00085, beta_end=0.012, prediction_type="v_prediction", steps_offset=1)
)


class ToyNetwork(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.conv_in, self.time = nn.Linear(3, width), nn.Linear(16, width)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.conv_norm_out, self.conv_out = nn.GroupNorm(1, width), nn.Linear(width, 2)

    def forward(self, sample, timestep, prompts, labels):
        x = self.conv_in(3 * sample.flatten(1)) + self.time(get_timestep_embedding(timestep / 50, 16, max_period=50))
        features = []
        for layer in self.layers:
            x = x + layer(silu(x))
            features.append(x[..., None, None])
        return UNetOutput(self.conv_out(silu(x))[..., None, None], None, features)


class ToyBackbone(CrossDomainBackbone):
    rig = ERA3D_RIG


class GaussianMixture:
    """Examples whose points are resampled on every call. The condition is the example's index times 1e-6."""

    def __len__(self):
        return 1000

    def get_cache_key(self, index):
        return index

    def get_batch(self, indices, generators):
        noise = create_noise_source(generators, torch.device("cpu"))(12, 10)
        x0 = MODES[noise[..., :8].argmax(-1)] + MODE_STD * noise[..., 8:]
        input_latents = torch.tensor(indices).view(-1, 1, 1, 1, 1).expand(-1, 12, 1, 1, 1) * 1e-6
        labels = x0[..., :0]
        return Batch(x0[..., None, None], {"latents": input_latents, "labels": labels}, torch.zeros(len(indices), 2))


def create_toy_denoiser(seed=0):
    torch.manual_seed(seed)
    return Denoiser(ToyNetwork(), ToyBackbone(None, None), SCHEDULE, VelocityPrediction())


def create_context(student, teacher=None, **fields):
    fields = {"examples": GaussianMixture(), "teacher_sampler": Sampler(guidance=1.0)} | fields
    return ObjectiveContext(student=student, teacher=teacher or student, **fields)


def train_objective(objective, seed=0):
    return list(run_updates(objective, Accelerator(), range(objective.settings.steps), seed))


def sample_points(denoiser, sampler, object_count=400, seed=123):
    generators = [torch.Generator().manual_seed(seed)] * object_count
    x0, condition, _ = GaussianMixture().get_batch(range(object_count), generators)
    noise = create_noise_source(generators, x0.device)
    return denoiser.sample(noise(*x0.shape[1:]), condition, sampler, noise).x0.view(-1, 2)


def compute_mode_fractions(points):
    """Return the fraction of `points` within 3 standard deviations of each mode. True samples sum to 0.989."""
    return (torch.cdist(points, MODES) < 3 * MODE_STD).float().mean(dim=0)


@cache
def train_toy_teacher():
    """Return a frozen teacher of the mixture. Tests share it, so they must not modify it."""
    teacher = create_toy_denoiser()
    settings = TeacherConfig(steps=600, batch_size=32, learning_rate=1e-2, ema=0, weighting="min_snr")
    train_objective(TeacherObjective(create_context(teacher), settings))
    teacher.network.requires_grad_(False)
    return teacher
