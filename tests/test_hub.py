"""Downloads by the Hub's real client, from a mock Hub on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import huggingface_hub
import pytest
import torch
from golden import convert_to_pickles
from huggingface_hub import constants, file_download
from safetensors.torch import load_file

from acc3d import Acc3DError, Acc3DPipeline
from acc3d.backbones.era3d import ERA3D
from acc3d.backbones.registry import is_model_cached, list_published_models, locate_model
from acc3d.cli import main
from acc3d.models import model_registry
from acc3d.models.checkpoint_loading import wrap_load_errors
from acc3d.models.versions import compute_fingerprint, read_fingerprint

COMMIT = "a" * 40
REPOSITORY = "someone/model"
WEIGHTS = "unet/packed-1.safetensors"
MINI = model_registry.BUNDLED_MODELS["mini"]


def read_files(directory):
    paths = filter(Path.is_file, directory.rglob("*"))
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


FILES = read_files(MINI)
FILES["pytorch_model.bin"] = b"a pickle, which must not be downloaded"


class MockHubHandler(BaseHTTPRequestHandler):
    """Serves the server's `repositories`, and FILES as any other. Its other attributes select the injected fault."""

    def do_GET(self):
        path = urlsplit(self.path).path
        self.server.requests.append((self.command, path, self.headers.get("Range")))
        files = next((files for name, files in self.server.repositories.items() if f"/{name}/" in path), FILES)
        if self.server.status_code != 200:
            self.send_body(b"{}", self.server.status_code, {"X-Error-Code": self.server.error_code})
        elif "/tree/" in path:
            entries = [{"type": "file", "path": name, "size": len(data), "oid": COMMIT} for name, data in files.items()]
            self.send_body(json.dumps(entries).encode())
        elif path.startswith("/api/"):
            self.send_body(json.dumps({"id": REPOSITORY, "sha": COMMIT}).encode())
        else:
            name = path.split("/", 5)[5]
            self.send_file(name, files[name])

    def do_HEAD(self):
        self.do_GET()

    def send_file(self, name, content):
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}
        offset = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").rstrip("-"))
        if offset:
            headers["Content-Range"] = f"bytes {offset}-{len(content) - 1}/{len(content)}"
        fault = self.server.fault if (self.command, name, offset) == ("GET", WEIGHTS, 0) else None
        body = content[: len(content) // 2] if fault == "truncate" else content[offset:]
        self.send_body(body, 206 if offset else 200, headers, len(body) // 2 if fault == "disconnect" else None)

    def send_body(self, body, status_code=200, headers=None, sent_length=None):
        self.send_response(status_code)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:sent_length])

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler)
    server.requests, server.status_code, server.error_code, server.fault = [], 200, "", None
    server.repositories = {}
    endpoint = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_ASSETS_CACHE": str(tmp_path / "assets"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "DOWNLOAD_CHUNK_SIZE": 2**16,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(file_download, "time", SimpleNamespace(sleep=lambda seconds: None))  # the delay of a retry
    monkeypatch.chdir(tmp_path)
    huggingface_hub.close_session()
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
    huggingface_hub.close_session()


def assert_download_complete(model):
    model_directory = locate_model(model).directory
    files = {path.relative_to(model_directory).as_posix(): path for path in model_directory.rglob("*.*")}
    assert files.keys() == FILES.keys() - {"pytorch_model.bin"}
    assert all(path.read_bytes() == FILES[name] for name, path in files.items())


def test_download_resumes_after_disconnect(hub):
    hub.fault = "disconnect"
    assert_download_complete(REPOSITORY)
    ranges = [byte_range for method, path, byte_range in hub.requests if method == "GET" and path.endswith(WEIGHTS)]
    assert len(ranges) == 2 and ranges[0] is None and ranges[1] != "bytes=0-" and ranges[1].startswith("bytes=")


def test_truncated_download_raises_and_retry_completes_it(hub, monkeypatch):
    hub.fault = "truncate"
    with pytest.raises(Acc3DError, match=r"could not be downloaded \(Consistency check failed.* retry"):
        locate_model(REPOSITORY)
    with monkeypatch.context() as patch, pytest.raises(Acc3DError, match="incomplete"):
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        locate_model(REPOSITORY)
    hub.fault = None
    assert_download_complete(REPOSITORY)


@pytest.mark.parametrize(
    ("status_code", "error_code", "expected"),
    [
        (401, "RepoNotFound", "hf auth login"),
        (401, "", "hf auth login"),
        (403, "GatedRepo", "accept its terms"),
        (403, "", "HF_TOKEN"),
        (404, "RepoNotFound", "Check the name"),
    ],
)
def test_http_error_prints_one_line_with_remedy(hub, toy_image, capsys, status_code, error_code, expected):
    hub.status_code, hub.error_code = status_code, error_code
    assert main(["infer", str(toy_image), "--model", REPOSITORY]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert all(text in line for text in (REPOSITORY, str(status_code), expected, "Choose mini"))


def test_denial_of_auxiliary_network_gives_remedy(hub):
    from transformers import AutoConfig

    from acc3d.metrics.networks import load_networks

    hub.status_code, hub.error_code = 401, "GatedRepo"
    assert "hf auth login" in load_networks(["lpips"], "cpu")[1]["lpips"]
    with pytest.raises(Acc3DError, match=r"cannot load backbone: .*hf auth login"), wrap_load_errors("backbone"):
        AutoConfig.from_pretrained(REPOSITORY)


@pytest.mark.parametrize("cause", ["offline", "server_error", "expired_token"])
def test_warm_cache_loads_without_hub(hub, monkeypatch, cause):
    assert not model_registry.is_cached(REPOSITORY)
    assert_download_complete(REPOSITORY)
    hub.requests.clear()
    assert model_registry.is_cached(REPOSITORY)
    hub.status_code = 401 if cause == "expired_token" else 500
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", cause == "offline")
    assert Acc3DPipeline.from_pretrained(REPOSITORY, device="cpu").size == 96
    assert bool(hub.requests) == (cause != "offline")


@pytest.mark.parametrize(
    ("model", "local_directory"),
    [
        ("era3d", "pengHTYX"),
        ("era3d", ERA3D.repository),
        (ERA3D.repository + "-ortho", "pengHTYX"),
        (REPOSITORY, "someone"),
    ],
)
def test_local_directory_does_not_shadow_hub_id(hub, model, local_directory):
    Path(local_directory).mkdir(parents=True)
    assert_download_complete(model)


def test_local_copy_at_hub_id_takes_precedence(hub):
    Path("pengHTYX").mkdir()
    Path(ERA3D.repository).symlink_to(MINI)
    assert locate_model("era3d").directory == Path(ERA3D.repository)
    assert not hub.requests


def list_downloaded_weights(hub):
    paths = {path for method, path, _ in hub.requests if method == "GET" and path.endswith((".bin", ".safetensors"))}
    return sorted(path.split("/", 5)[5] for path in paths)


def test_pickle_is_downloaded_only_where_there_are_no_safetensors(
    hub, tiny_wonder3d, copy_directories, monkeypatch, caplog
):
    model, _ = list_published_models()["wonder3d"]
    files = read_files(convert_to_pickles(copy_directories(tiny_wonder3d)))
    vae_weights = "vae/diffusion_pytorch_model.safetensors"
    files |= {vae_weights: (tiny_wonder3d / vae_weights).read_bytes(), "unet/optimizer.bin": b"unused"}
    hub.repositories[model.repository] = files
    huggingface_hub.snapshot_download(model.repository, allow_patterns=["*/*.json", "*.safetensors"])
    assert not is_model_cached(model)
    locate_model("wonder3d")
    assert "AGPL-3.0" in caplog.text and is_model_cached(model)
    expected = ["image_encoder/pytorch_model.bin", "unet/diffusion_pytorch_model.bin", vae_weights]
    assert list_downloaded_weights(hub) == expected
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert Acc3DPipeline.from_pretrained("wonder3d", device="cpu").backbone.name == "wonder3d"


def test_white_variant_is_assembled_from_two_repositories(hub, tiny_zero123plus, tmp_path, monkeypatch, caplog):
    model, _ = list_published_models()["zero123plus-white"]
    base_weights = load_file(tiny_zero123plus / "unet/diffusion_pytorch_model.safetensors")
    weights = {key: -weight for key, weight in base_weights.items()}
    torch.save(weights, tmp_path / "white.bin")
    hub.repositories[model.base_repository] = read_files(tiny_zero123plus)
    hub.repositories[model.repository] = {
        "diffusion_pytorch_model.bin": (tmp_path / "white.bin").read_bytes(),
        "instant_mesh_large.ckpt": b"unused",
    }
    assert not is_model_cached(model)
    model_directory = locate_model("zero123plus-white").directory
    assert caplog.text.count("CC-BY-NC-4.0, non-commercial") == 2
    assert not any(name.startswith("unet/") for name in list_downloaded_weights(hub))
    assert is_model_cached(model) and not is_model_cached(list_published_models()["zero123plus"][0])

    assert read_fingerprint(locate_model("zero123plus").directory) == compute_fingerprint(base_weights)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate_model(model.repository).directory == model_directory
    assert read_fingerprint(model_directory) == compute_fingerprint(weights)
    pipeline = Acc3DPipeline.from_pretrained(model_directory, device="cpu")
    assert pipeline.backbone.name == "zero123plus-white"
    assert compute_fingerprint(pipeline.unet.state_dict()) == compute_fingerprint(weights)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("sudo-ai/zero123plus-v1.2", "zero123plus"),
        ("sudo-ai/zero123plus-v1.1", "zero123plus-v1.1"),
        ("SUDO-AI/zero123plus-v1.1", "zero123plus-v1.1"),
        ("zero123plus-v1.1", "zero123plus-v1.1"),
        (ERA3D.repository, "era3d"),
    ],
)
def test_name_or_hub_id_selects_backbone(hub, model, expected):
    source = locate_model(model)
    assert (source.backbone_class.name, source.adapter) == (expected, None)
