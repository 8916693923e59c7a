"""Samplers from noise to clean latents. A sampler takes any function (x_t, t) -> x0."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from torch import Tensor

from acc3d.diffusion.noise import NoiseSource
from acc3d.diffusion.schedule import NoiseSchedule, Time
from acc3d.errors import Acc3DError

DenoiseFunction = Callable[[Tensor, float], Tensor]
StepCallback = Callable[[int, float, Tensor], Tensor]  # (step index, its timestep, latents after it) -> latents
MAX_STEPS = 250


def compute_ode_step(schedule: NoiseSchedule, x: Tensor, x0: Tensor, t: Time, t_next: Time) -> Tensor:
    """Return x at `t_next` by the deterministic DDIM step, which is also DPM-Solver++ of order 1."""
    return schedule.add_noise(x0, schedule.predict_epsilon(x, x0, t), t_next)


def _keep_latents(step_index: int, t: float, x: Tensor) -> Tensor:
    return x


def sample_ddim(
    denoise: DenoiseFunction,
    x: Tensor,
    schedule: NoiseSchedule,
    timesteps: Sequence[float],
    eta: float,
    noise: NoiseSource,
    mean_shift: float = 0,
    callback: StepCallback = _keep_latents,
) -> Tensor:
    """Sample by DDIM (Song et al. 2021, equations 12 and 16). As in diffusers, ε comes from the unclipped x0.

    The first x0 prediction, which is the conditional mean, is scaled by `mean_shift` and added to the initial noise.
    """
    for index, (t, t_next) in enumerate(zip(timesteps, schedule.get_step_targets(timesteps), strict=True)):
        x0 = denoise(x, t)
        if index == 0:
            x = x + mean_shift * x0
        (alpha, sigma), (alpha_next, sigma_next) = schedule.get_alpha_sigma(t, x), schedule.get_alpha_sigma(t_next, x)
        noise_std = eta * sigma_next / sigma * (1 - (alpha / alpha_next) ** 2).sqrt()
        eps_scale = (sigma_next**2 - noise_std**2).clamp(min=0).sqrt()
        x = alpha_next * schedule.clip_x0(x0) + eps_scale * schedule.predict_epsilon(x, x0, t)
        if eta > 0:
            x = x + noise_std * noise(*x.shape[1:])
        x = callback(index, t, x)
    return x


def sample_dpm_heun(
    denoise: DenoiseFunction,
    x: Tensor,
    schedule: NoiseSchedule,
    timesteps: Sequence[float],
    callback: StepCallback = _keep_latents,
) -> Tensor:
    """Sample by multistep DPM-Solver++ (Lu et al. 2022) of order 2, in Heun's form. The last step returns x0."""

    def compute_half_log_snr(t: float) -> Tensor:
        alpha, sigma = schedule.get_alpha_sigma(t, x)
        return (alpha / sigma).log()

    previous = None
    for index, (t, t_next) in enumerate(pairwise(timesteps)):
        x0 = denoise(x, t)
        x = compute_ode_step(schedule, x, x0, t, t_next)
        if previous is not None:
            t_previous, x0_previous = previous
            h = compute_half_log_snr(t_next) - compute_half_log_snr(t)
            slope = (x0 - x0_previous) / (compute_half_log_snr(t) - compute_half_log_snr(t_previous))
            x = x + schedule.get_alpha_sigma(t_next, x)[0] * ((-h).expm1() + h) * slope
        previous = t, x0
        x = callback(index, t, x)
    return callback(len(timesteps) - 1, timesteps[-1], denoise(x, timesteps[-1]))


def sample_renoise(
    denoise: DenoiseFunction,
    x: Tensor,
    schedule: NoiseSchedule,
    timesteps: Sequence[float],
    noise: NoiseSource,
    callback: StepCallback = _keep_latents,
) -> Tensor:
    """Denoise pure noise in one step. Each further step adds new noise to the result and denoises it."""
    for index, t in enumerate(timesteps):
        x = schedule.clip_x0(denoise(x, t))
        if index + 1 < len(timesteps):
            x = schedule.renoise_prediction(x, noise(*x.shape[1:]), timesteps[index + 1])
        x = callback(index, t, x)
    return x


def compute_edge_timesteps(first_timestep: float, second_timestep: float, step_count: int) -> list[float]:
    """Return `step_count` timesteps: `first_timestep`, then evenly spaced ones that descend from `second_timestep`."""
    return [first_timestep, *(round(second_timestep * (1 - k / (step_count - 1))) for k in range(step_count - 1))]


@dataclass(frozen=True)
class Sampler:
    """A model's sampling settings, which are saved with it. The defaults are Era3D's."""

    method: str = "ddim"  # or "dpm_heun", "renoise", or "consistency": renoise on the schedule's own spacing
    steps: int = 40
    guidance: float = 3.0
    eta: float = 1.0  # ddim only
    timesteps: Sequence[Sequence[float]] = ()  # explicit timesteps: one row for each step count that has them
    temperature: float = 1.0  # scales all the noise: below 1, samples are more typical and less varied
    lean: float = 0.0  # ddim only. Offsets the bias of a low temperature toward background, which thins objects

    def __post_init__(self) -> None:
        if self.method not in ("ddim", "dpm_heun", "renoise", "consistency"):
            raise Acc3DError(f"unknown sampler {self.method!r}: choose ddim, dpm_heun, renoise or consistency")
        if not isinstance(self.steps, int) or not 1 <= self.steps <= MAX_STEPS:
            raise Acc3DError(f"steps must be an integer from 1 to {MAX_STEPS}, not {self.steps}")
        if not (math.isfinite(self.guidance) and self.guidance >= 0):
            raise Acc3DError(f"guidance must be finite and at least 0, not {self.guidance}")
        if not 0 <= self.eta <= 1:
            raise Acc3DError(f"eta must be from 0 to 1, not {self.eta}")
        if not 0 < self.temperature <= 1:
            raise Acc3DError(f"temperature must be above 0 and at most 1, not {self.temperature}")
        if not 0 <= self.lean <= 1:
            raise Acc3DError(f"lean must be from 0 to 1, not {self.lean}")
        if self.eta and self.method != "ddim":
            raise Acc3DError(f"eta applies to teachers, which sample by DDIM; this model's sampler is {self.method}")
        if self.method == "renoise" and not any(len(row) in (2, self.steps) for row in self.timesteps):
            raise Acc3DError(f"the renoise sampler needs timesteps for 2 steps or for steps={self.steps}")

    @property
    def is_teacher(self) -> bool:
        """Whether this is the sampler of a model that has not been distilled."""
        return self.method == "ddim"

    def get_timesteps(self, schedule: NoiseSchedule) -> list[float]:
        """Return the timesteps at which the network is evaluated."""
        if row := next((row for row in self.timesteps if len(row) == self.steps), None):
            if not all(0 <= t <= schedule.last_timestep for t in row) or any(a < b for a, b in pairwise(row)):
                raise Acc3DError(f"timesteps must descend, between {schedule.last_timestep} and 0, not {list(row)}")
            return list(row)
        if self.method == "renoise":
            first_timestep, second_timestep = self.timesteps[-1][:2]
            return compute_edge_timesteps(first_timestep, second_timestep, self.steps)
        if self.method == "dpm_heun":
            return schedule.space_timesteps(self.steps + 1)[:-1]
        return schedule.space_timesteps(self.steps)

    def __call__(
        self,
        denoise: DenoiseFunction,
        z: Tensor,
        schedule: NoiseSchedule,
        noise: NoiseSource,
        callback: StepCallback | None = None,
    ) -> Tensor:
        """Sample clean latents from the unit Gaussian noise `z`."""

        def sample_scaled_noise(*shape: int) -> Tensor:
            return self.temperature * noise(*shape)

        timesteps, callback = self.get_timesteps(schedule), callback or _keep_latents
        x = schedule.scale_initial_noise(self.temperature * z, timesteps[0])
        if self.method == "ddim":
            return sample_ddim(denoise, x, schedule, timesteps, self.eta, sample_scaled_noise, self.lean, callback)
        if self.method == "dpm_heun":
            return sample_dpm_heun(denoise, x, schedule, timesteps, callback)
        return sample_renoise(denoise, x, schedule, timesteps, sample_scaled_noise, callback)


def create_student_sampler(first_timestep: int, second_timestep: int, temperature: float = 1.0) -> Sampler:
    """Return the sampler of acc3d's students, with timesteps for 1 to 4 steps."""
    timesteps = [compute_edge_timesteps(first_timestep, second_timestep, step_count) for step_count in range(1, 5)]
    return Sampler("renoise", 2, 1.0, 0.0, timesteps, temperature)
