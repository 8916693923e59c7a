"""Device selection and TF32, with a simulated GPU count."""

import pytest
import torch

from acc3d import Acc3DError, devices
from acc3d.cli import main
from acc3d.devices import choose_device, enable_tf32

DRIVER_ERROR = "The NVIDIA driver on your system is too old (found version 11040)"


@pytest.fixture
def unusable_gpu(monkeypatch):
    create_ones = torch.ones

    def create_ones_or_fail(*args, device=None, **kwargs):
        if str(device).startswith("cuda"):
            raise RuntimeError(f"{DRIVER_ERROR}.\nCUDA kernel errors might be asynchronously reported")
        return create_ones(*args, device=device, **kwargs)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", create_ones_or_fail)


def test_unusable_gpu_falls_back_to_cpu_with_reason(unusable_gpu, toy_image, tmp_path, capsys):
    assert main(["infer", str(toy_image), "--out", str(tmp_path), "--no-mesh"]) == 0
    output = capsys.readouterr()
    assert f"Using the CPU, because device cuda is unusable: {DRIVER_ERROR}\n" in output.err
    assert "on cpu" in output.out and DRIVER_ERROR not in output.out


@pytest.mark.parametrize("name", ["cuda", "cuda:0"])
def test_explicit_unusable_gpu_raises_with_reason(unusable_gpu, name):
    with pytest.raises(Acc3DError, match=r"is unusable \(The NVIDIA driver .* --device cpu"):
        choose_device(name)


def test_each_process_probes_only_its_own_gpu(monkeypatch):
    probed_devices = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(devices, "probe_device", probed_devices.append)
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert [choose_device(), choose_device("cuda:0")] == probed_devices == [torch.device("cuda", i) for i in (1, 0)]


@pytest.mark.parametrize(
    ("setting", "value"),
    [("fp32_precision", "none"), ("fp32_precision", "ieee"), ("fp32_precision", "tf32"), ("allow_tf32", True)],
)
def test_enable_tf32_restores_setting(setting, value):
    matmul = torch.backends.cuda.matmul
    setattr(matmul, setting, value)
    try:
        with pytest.raises(KeyboardInterrupt), enable_tf32():
            assert matmul.fp32_precision == "tf32"
            assert torch.backends.mkldnn.matmul.fp32_precision != "tf32"
            assert value == "tf32" or matmul.allow_tf32
            raise KeyboardInterrupt
        assert getattr(matmul, setting) == value
        assert value == "tf32" or matmul.allow_tf32 == (value is True)
    finally:
        matmul.allow_tf32 = False
        matmul.fp32_precision = "none"
