"""Every command on a fake GPU, which rejects CPU tensors and float64."""

import json
import os
import subprocess
import sys
from pathlib import Path

import fake_device_commands
import pytest


@pytest.fixture(scope="module")
def scenario_results(shared, tmp_path_factory):
    working_directory = tmp_path_factory.mktemp("fake_device")
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, fake_device_commands.__file__, shared.resolve()]
    process = subprocess.run(command, cwd=working_directory, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads((working_directory / "results.json").read_text()), process.stderr


def test_every_scenario_runs_on_fake_device(scenario_results, subtests):
    """One test, so that parallel test workers do not each start the subprocess."""
    results, stderr = scenario_results
    for name in fake_device_commands.SCENARIOS:
        with subtests.test(name):
            assert "traceback" not in results[name], results[name]["traceback"] + stderr
            is_unit_check = name in ("reject_invalid_operations", "compute_float64_statistics")
            assert results[name]["operation_count"] > (0 if is_unit_check else 500)  # not only the device's probe
