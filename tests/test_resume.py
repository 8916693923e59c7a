"""Runs that are interrupted, killed, corrupted, or distributed over two processes."""

import json
import multiprocessing
import os
import shutil
import signal
import socket
import sys
from types import SimpleNamespace

import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from tiny_run import STAGES, reduce_fixed_costs

from acc3d import Acc3DError, Acc3DPipeline, export, train
from acc3d.cli import main
from acc3d.objectives.base import Objective
from acc3d.training import checkpoints
from acc3d.training.settings import load_config
from acc3d.training.trackers import MetricsLogger


def read_last_state(run_directory):
    return checkpoints.read_state(checkpoints.list_checkpoints(run_directory)[-1])


def assert_same_result(run_directory, expected_directory):
    torch.testing.assert_close(read_last_state(run_directory), read_last_state(expected_directory), atol=0, rtol=0)


def train_in_subprocess(overrides, run_directory, environment, stage, signal_number):
    """Train, and signal this process: in the third update of `stage`, or for SIGKILL during a checkpoint write."""
    os.environ.update(environment)
    reduce_fixed_costs(pytest.MonkeyPatch())
    original_finish_update, original_save_file = Objective.finish_update, checkpoints.save_file

    def finish_update_and_signal(self, step, metrics):
        original_finish_update(self, step, metrics)
        if environment:
            weights = {name: value.detach().contiguous() for name, value in self.state_dict().items()}
            save_file(weights, run_directory.parent / f"{self.name}-{environment['RANK']}.safetensors")
        if (self.name, step) == (stage, 2) and signal_number != signal.SIGKILL:
            os.kill(os.getpid(), signal_number)

    def save_truncated_file(tensors, path, metadata):
        original_save_file(tensors, path, metadata=metadata)
        if path.stem == f"{stage}-0000004" and signal_number == signal.SIGKILL:
            os.truncate(path, 1000)
            os.kill(os.getpid(), signal_number)

    Objective.finish_update, checkpoints.save_file = finish_update_and_signal, save_truncated_file
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.exit(main(["train", *overrides, "--out", str(run_directory)]))


def run_subprocesses(*calls):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["acc3d.training.run", "pytest", "torch._dynamo"])
    processes = [context.Process(target=train_in_subprocess, args=arguments, daemon=True) for arguments in calls]
    for process in processes:
        process.start()
    for process in processes:
        process.join(900)
    return [process.exitcode for process in processes]


@pytest.mark.parametrize(
    ("signal_number", "exit_code", "saved_step"),
    [(signal.SIGTERM, -15, 3), (signal.SIGKILL, -9, 2), (signal.SIGINT, 130, 3)],
)
def test_run_interrupted_in_every_stage_matches_uninterrupted_run(
    tiny_run, tiny_settings, tmp_path, signal_number, exit_code, saved_step
):
    for stage in STAGES:
        overrides = [*tiny_settings, "checkpoint_every=2"]
        assert run_subprocesses((overrides, tmp_path, {}, stage, signal_number)) == [exit_code]
        assert checkpoints.list_checkpoints(tmp_path)[-1].stem == f"{stage}-{saved_step:07d}"
    train(tmp_path / "config.yaml", out=tmp_path)
    assert_same_result(tmp_path, tiny_run)
    assert not list(tmp_path.glob("checkpoints/.partial-*"))


def test_two_processes_stay_synchronized_stop_together_and_resume(tiny_run, tiny_settings, tmp_path):
    def launch_processes(run_directory, stop_stage=None):
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        group_environment = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
            "WORLD_SIZE": "2",
            "LOCAL_WORLD_SIZE": "2",
        }
        environments = [
            group_environment | {"RANK": rank, "LOCAL_RANK": rank, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
            for rank in "01"
        ]
        overrides = [*tiny_settings, *(f"{stage}.accumulate=1" for stage in STAGES)]
        overrides += ["edge.distillation_weight=0"]  # so that the loss terms depend on a random branch
        return run_subprocesses(
            (overrides, run_directory, environments[0], None, 0),
            (overrides, run_directory, environments[1], stop_stage, signal.SIGTERM),
        )

    assert launch_processes(tmp_path / "uninterrupted") == [0, 0]
    for stage in STAGES:
        states = (load_file(tmp_path / f"{stage}-{rank}.safetensors") for rank in "01")
        torch.testing.assert_close(*states, atol=0, rtol=0)
    # Two processes receive the same data as one process with two gradient accumulation steps.
    distributed_record, single_process_record = (
        json.loads((run_directory / "log.jsonl").read_text().splitlines()[0])
        for run_directory in (tmp_path / "uninterrupted", tiny_run)
    )
    assert distributed_record["network_grad_norm"] == pytest.approx(
        single_process_record["network_grad_norm"], rel=1e-3
    )

    assert launch_processes(tmp_path / "interrupted", stop_stage="edge") == [-15, -15]
    assert launch_processes(tmp_path / "interrupted") == [0, 0]
    assert_same_result(tmp_path / "interrupted", tmp_path / "uninterrupted")


@pytest.mark.parametrize("corrupt_bytes", [lambda data: data[: len(data) // 2], lambda data: data[:-400] + bytes(400)])
def test_corrupt_checkpoint_falls_back_to_previous(tiny_run, tiny_settings, tmp_path, corrupt_bytes):
    run_directory = train(None, [*tiny_settings, "checkpoint_every=2"], out=tmp_path / "run").parent
    previous_path, latest_path = checkpoints.list_checkpoints(run_directory, "edge")
    latest_path.write_bytes(corrupt_bytes(latest_path.read_bytes()))
    with pytest.raises(Acc3DError, match="is corrupt"):
        checkpoints.read_trained_weights(latest_path)
    exported = load_file(export(run_directory, tmp_path / "model") / "unet/diffusion_pytorch_model.safetensors")
    torch.testing.assert_close(exported, checkpoints.read_trained_weights(previous_path))
    train(run_directory / "config.yaml", out=run_directory)
    assert_same_result(run_directory, tiny_run)
    assert len(list(run_directory.glob("checkpoints/damaged-*/*"))) == 1

    for path in (previous_path, latest_path):
        path.write_bytes(b"")
    with pytest.raises(Acc3DError, match="no earlier checkpoint"):
        train(run_directory / "config.yaml", out=run_directory)


def test_disk_full_and_out_of_memory_errors_are_reported_and_keep_checkpoints(tiny_run, tmp_path, monkeypatch):
    run_directory = shutil.copytree(tiny_run, tmp_path / "run")
    for target, error, message in [
        ("acc3d.training.checkpoints.save_file", SafetensorError("No space left on device"), "No space left"),
        ("acc3d.objectives.edge.compute_l1_distance", torch.OutOfMemoryError(), "lower the stage's batch_size"),
    ]:

        def raise_error(*_, error=error, **__):
            raise error

        with monkeypatch.context() as patch, pytest.raises(Acc3DError, match=message):
            patch.setattr(target, raise_error)
            train(run_directory / "config.yaml", ["edge.steps=5"], out=run_directory)
        assert_same_result(run_directory, tiny_run)


def test_non_finite_weights_are_not_saved(tmp_path):
    with pytest.raises(Acc3DError, match="diverged"):
        checkpoints.Checkpoint("edge", 1, {}, "", [], {}).save(tmp_path, {"weight": torch.tensor([torch.inf])})
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_half_precision_with_gradient_checkpointing_resumes_exactly(tiny_run, tiny_settings, tmp_path, precision):
    overrides = [*tiny_settings, f"model={tiny_run / 'teacher'}", "stages=[edge]", "edge.steps=3", "data.held_out=0"]
    overrides += [f"precision={precision}", "gradient_checkpointing=true", "edge.accumulate=1"]
    train(None, overrides, out=tmp_path / "uninterrupted")
    for max_steps in (2, None):
        train(None, overrides, out=tmp_path / "interrupted", max_steps=max_steps)
    assert_same_result(tmp_path / "interrupted", tmp_path / "uninterrupted")
    teacher_weights = checkpoints.read_trained_weights(checkpoints.list_checkpoints(tiny_run, "teacher")[-1])
    assert not torch.equal(
        read_last_state(tmp_path / "uninterrupted")["network/conv_out.weight"], teacher_weights["conv_out.weight"]
    )


def test_teacher_with_wrong_prediction_type_is_rejected(tmp_path):
    pipeline = Acc3DPipeline.from_pretrained("mini-teacher", device="cpu")
    pipeline.scheduler.register_to_config(prediction_type="epsilon")
    pipeline.save_pretrained(tmp_path / "model")
    with pytest.raises(Acc3DError, match="has prediction_type epsilon, but its network behaves as sample"):
        train(None, [f"model={tmp_path / 'model'}", "data.shapes=2"], out=tmp_path / "run")


def test_wandb_receives_metrics_only_if_enabled(tiny_settings, tmp_path, monkeypatch):
    init_calls, logged_metrics = [], []
    wandb_run = SimpleNamespace(log=logged_metrics.append, define_metric=lambda *_, **__: None, finish=lambda: None)
    monkeypatch.setitem(
        sys.modules, "wandb", SimpleNamespace(init=lambda **options: init_calls.append(options) or wandb_run)
    )
    for overrides in ([], ["wandb=mine"], ["wandb=mine"]):
        metrics_logger = MetricsLogger(tmp_path, load_config(None, overrides), "edge", 0)
        metrics_logger.log_metrics(1, {"anchor": 0.5, "adversarial": float("nan")})
        metrics_logger.close()
    assert logged_metrics == 2 * [{"step": 1, "anchor": 0.5}]
    assert init_calls[0] == init_calls[1] and init_calls[0]["project"] == "mine"
    assert json.loads((tmp_path / "log.jsonl").read_text().splitlines()[0])["adversarial"] is None
