"""The distribution of a benchmark's objects over the processes of `accelerate launch` or `torchrun`."""

import os
from dataclasses import replace

import torch
from tqdm import tqdm

from acc3d.devices import choose_device
from acc3d.evaluate.protocol import Scan
from acc3d.evaluate.scoring import Scorer
from acc3d.evaluate.store import Record


def get_rank() -> int:
    return int(os.environ.get("RANK", 0))


def choose_process_device(name: str | None) -> torch.device:
    """Return `choose_device(name)`. Under a launcher, a CUDA device with no index becomes this process's own GPU."""
    device = choose_device(name)
    if device.type == "cuda" and device.index is None and "LOCAL_RANK" in os.environ:
        return choose_device(f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}")
    return device


def score_scans(scorer: Scorer, scans: list[Scan]) -> list[Record]:
    """Score this rank's shard of `scans`, and return the ground truth failures.

    Rank 0 then iterates over all other scans, waiting for their locks or scoring them. So no process blocks in a
    collective operation, which would time out, and a crashed process loses no results.
    """
    rank, world_size = get_rank(), int(os.environ.get("WORLD_SIZE", 1))
    assigned_scans, failures = scans[rank::world_size], []
    remaining_scans = [scan for index, scan in enumerate(scans) if index % world_size and not rank]
    for scan in tqdm(assigned_scans + remaining_scans[::-1], desc="eval", unit="object", disable=bool(rank) or None):
        if reason := scorer.score_scan(replace(scan)):  # a copy, so that its mesh is freed
            failures.append({"name": scan.name, "row": None, "direction": None, "stage": "truth", "reason": reason})
    return failures
