"""`acc3d doctor`."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import acc3d
from acc3d.backbones.registry import list_published_models
from acc3d.cli import main
from acc3d.doctor import describe_full_size_cost
from acc3d.models.model_registry import BUNDLED_MODELS
from acc3d.redaction import redact_text

TOKEN = "hf_" + "x" * 34


@pytest.fixture(autouse=True)
def private_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))


def test_report_lists_versions_and_requirements(capsys, shared):
    assert main(["doctor", "--device", "cpu"]) == 0
    output = capsys.readouterr().out
    assert all(text in output for text in (f"acc3d {acc3d.__version__}", "torch 2.", "AGPL-3.0", "a token is set"))
    assert TOKEN not in output and "Self-check" not in output
    models = acc3d.diagnose_environment(device="cpu")["models"]
    assert models.keys() == {"mini", "mini-teacher", *list_published_models()}
    assert all(model["is_available_offline"] == (name in BUNDLED_MODELS) for name, model in models.items())
    rows = (shared / "era3d/full-size/weight-files.tsv").read_text().splitlines()[1:]
    assert models["era3d"]["download_gb"] == round(sum(int(row.split()[1]) for row in rows) / 1e9, 1)


def test_report_gives_reason_for_unusable_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    for module in ("devices", "doctor"):
        monkeypatch.setattr(f"acc3d.{module}.probe_device", lambda device: "the driver is too old")
    report = acc3d.diagnose_environment()
    assert report["gpus"] == [{"device": "cuda:0", "name": None, "error": "the driver is too old"}]
    assert (report["device"], report["default_model"]) == ("cpu", "mini")


def test_self_check_passes_for_mini(capsys):
    assert main(["doctor", "--model", "mini", "--json"]) == 0
    self_check = json.loads(capsys.readouterr().out)["self_check"]
    assert self_check["passed"] and self_check["model"] == "mini"
    assert float(self_check["results"]["VAE round trip"].split()[1]) > 25
    percentages = [int(text.rstrip("%")) for text in self_check["results"]["foreground per view"].split()]
    assert len(percentages) == 12 and all(10 < percentage < 60 for percentage in percentages)


@pytest.mark.parametrize(("corruption", "expected"), [("nan", "NaN"), ("truncated", "cannot load <model>/vae")])
def test_failed_self_check_hides_private_paths(copy_directories, tmp_path, capsys, corruption, expected):
    model_directory = copy_directories(BUNDLED_MODELS["mini"]).rename(tmp_path / "secret project")
    weights_path = model_directory / "vae/diffusion_pytorch_model.safetensors"
    save_file({key: weight * torch.nan for key, weight in load_file(weights_path).items()}, weights_path)
    if corruption == "truncated":
        weights_path.write_bytes(weights_path.read_bytes()[:500])
    assert main(["doctor", "--model", str(model_directory)]) == 1
    output = "".join(capsys.readouterr())
    assert "FAILED" in output and expected in output
    assert not any(text in output for text in ("secret", "project", tmp_path.name, TOKEN))


def test_redaction_keeps_only_public_text():
    text = (
        rf"acme/secret: /srv/a/b, C:\Users\me, https://me:key@host/x, {TOKEN}, models--acme--secret; unet/config.json"
    )
    expected = "<model>: <path> <path> <url> <token>, models--<model>; unet/config.json"
    assert redact_text(text, {"<model>": "acme/secret"}) == expected


@pytest.mark.parametrize(
    ("gflops", "dtype", "expected"),
    [(140, torch.float32, "4 minutes"), (140, torch.bfloat16, "90 seconds"), (1100, torch.float32, "30 seconds")],
)
def test_full_size_estimate_scales_with_the_measured_speed(gflops, dtype, expected, monkeypatch):
    monkeypatch.setattr("timeit.repeat", lambda *_, **__: [9.0, 2 * 1024**3 / (1e9 * gflops)])
    monkeypatch.setattr("acc3d.speed_estimate.get_default_dtype", lambda _: dtype)
    assert f"roughly {expected} per image" in describe_full_size_cost(torch.device("cpu"), "acc3d app")
