"""Log lines with the progress and the time left of a long `infer` call."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

logger = logging.getLogger(__name__)

LOG_INTERVAL_SECONDS = 15.0


def format_duration(seconds: float) -> str:
    """Return `seconds` at the precision of an estimate."""
    return f"{max(10, round(seconds, -1)):.0f} seconds" if seconds < 105 else f"{seconds / 60:.0f} minutes"


@dataclass
class ProgressLog:
    """Logs at most one line per `LOG_INTERVAL_SECONDS`, so a short call logs nothing."""

    image_count: int
    completed_count: int = 0
    start_time: float = field(default_factory=time.monotonic)
    log_time: float = field(default_factory=time.monotonic)

    def update(self, image_fraction: float) -> None:
        """Record that `image_fraction` of the current image is done."""
        fraction, now = (self.completed_count + image_fraction) / self.image_count, time.monotonic()
        if 0 < fraction < 1 and now - self.log_time >= LOG_INTERVAL_SECONDS:
            self.log_time, remaining_seconds = now, (now - self.start_time) * (1 - fraction) / fraction
            logger.info("%d%% done, about %s left", 100 * fraction, format_duration(remaining_seconds))

    @contextmanager
    def track_image(self, pipeline: Any, step_count: int, is_guided: bool) -> Iterator[None]:
        """Count one image. On a CPU, also follow the UNet's resnets and the decoder, since one step takes a minute."""
        self.update(0)
        resnets = [module for module in pipeline.unet.modules() if hasattr(module, "time_emb_proj")]
        decoder, pixel_count = getattr(pipeline.vae, "decoder", None), pipeline.backbone.image_count * pipeline.size**2
        step_cost = 2 if is_guided else 1  # decoding takes about as long as one unguided step
        resnet_count, completed_steps, decoded_pixels = 0, 0, 0

        def record_output(module: Any, _: Any, output: Any) -> None:
            nonlocal resnet_count, completed_steps, decoded_pixels
            if module is pipeline.unet:
                resnet_count, completed_steps = 0, completed_steps + 1
            elif module is decoder:
                decoded_pixels += output[:, 0].numel()
            else:
                resnet_count = min(resnet_count + 1, len(resnets))
            steps = completed_steps + resnet_count / max(len(resnets), 1)
            self.update((step_cost * steps + decoded_pixels / pixel_count) / (step_cost * step_count + 1))

        with ExitStack() as stack:
            for module in [pipeline.unet, decoder, *resnets] if pipeline.device.type == "cpu" else ():
                if module is not None:
                    stack.enter_context(module.register_forward_hook(record_output))
            try:
                yield
            finally:
                self.completed_count += 1
