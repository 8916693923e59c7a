"""A `UNet2DModel` that is a consistency model, such as ACT's, in the layout of `ConsistencyModelPipeline`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from diffusers import CMStochasticIterativeScheduler, UNet2DModel

from acc3d.backbones.unet2d import UNet2DBackbone
from acc3d.bundle import loader_only
from acc3d.diffusion.consistency import (
    EPSILON,
    RHO,
    SAMPLING_POINT_COUNT,
    SIGMA_DATA,
    ConsistencyParameterization,
    KarrasSchedule,
    T,
)
from acc3d.diffusion.parameterization import Parameterization
from acc3d.diffusion.samplers import Sampler
from acc3d.diffusion.schedule import NoiseSchedule
from acc3d.models.checkpoint_loading import read_json, require_version

if TYPE_CHECKING:
    from acc3d.models.component_loader import ComponentLoader

ACT_RECORD_FILE, ACT_RECORD_VERSION = "acc3d.json", 1  # in an export of `acc3d act train`


class ConsistencyBackbone(UNet2DBackbone):
    name = "consistency"
    default_sampler = Sampler("consistency", steps=1, guidance=1.0, eta=0.0)
    first_timestep = None
    scheduler_choices: ClassVar = {  # the defaults of `CMStochasticIterativeScheduler`
        "num_train_timesteps": (SAMPLING_POINT_COUNT,),
        "sigma_min": (EPSILON,),
        "sigma_max": (T,),
        "sigma_data": (SIGMA_DATA,),
        "rho": (RHO,),
        "s_noise": (1.0,),
        "clip_denoised": (True,),
    }

    @classmethod
    @loader_only
    def matches_directory(cls, model_directory: Path, model_index: dict[str, Any]) -> bool:
        class_names = [model_index.get(name, [None])[-1] for name in ("unet", "scheduler")]
        return class_names == [UNet2DModel.__name__, CMStochasticIterativeScheduler.__name__]

    @classmethod
    @loader_only
    def load_components(cls, loader: "ComponentLoader") -> dict[str, Any]:
        if (record_path := loader.directory / ACT_RECORD_FILE).is_file():
            require_version(loader.directory, read_json(record_path).get("version"), ACT_RECORD_VERSION)
        scheduler = loader.load_scheduler(scheduler_class=CMStochasticIterativeScheduler)
        return {"scheduler": scheduler, "unet": cls.load_unet(loader)}

    @property
    def schedule(self) -> NoiseSchedule:
        return KarrasSchedule()

    @property
    def parameterization(self) -> Parameterization:
        return ConsistencyParameterization()
