"""The job store, the queue and the access rules of `acc3d app`, with scripted workers in place of a model."""

import io
import json
import shutil
import socket
import sys
import zipfile
from contextlib import contextmanager
from pathlib import Path

import httpx2
import psutil
import pytest
from app_fakes import MISSING_MODEL, TIMEOUT, TOKEN, create_scripted_config, start_server, wait_for_job, wait_until
from starlette.testclient import TestClient

from acc3d import Acc3DError
from acc3d.app import runner, server
from acc3d.app.api import create_app
from acc3d.app.service import JobService
from acc3d.app.store import MAX_ATTEMPT_COUNT, JobStore
from acc3d.app.uploads import Upload, get_safe_file_name, save_view_uploads
from acc3d.cli import main

STORED_JOBS = Path(__file__).parent / "fixtures/jobs-v1"


@contextmanager
def open_client(output_directory, **settings):
    config = create_scripted_config(output_directory, **settings)
    with JobService(config) as service, TestClient(create_app(service), "http://localhost:7860") as client:
        yield client


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("jobs")


@pytest.fixture(scope="module")
def client(output_directory):
    with open_client(output_directory, max_queue_length=2, max_upload_bytes=10_000) as client:
        yield client


def post_job(client, name="toy", **options):
    return client.post("/api/jobs", files={"image": (f"{name}.png", b"image")}, **options)


def submit_job(client, name="toy"):
    response = post_job(client, name)
    assert response.status_code == 202, response.text
    return response.json()["id"]


def start_blocking_job(client, name="slow"):
    job_id = submit_job(client, name)
    wait_until(lambda: client.get(f"/api/jobs/{job_id}").json()["progress"]["stage"] == "sample")
    return job_id


def release_job(output_directory, job_id):
    (output_directory / ".acc3d-jobs" / job_id / "release").touch()


def get_worker_pid(client):
    job_id = wait_for_job(client, submit_job(client))["id"]
    return client.get(f"/api/jobs/{job_id}/files/report.json").json()["pid"]


async def call_without_body(app, headers):
    """Return the status of a `POST /api/jobs`. Reading the body fails the test."""
    scope = {"type": "http", "method": "POST", "path": "/api/jobs", "query_string": b""}
    messages = []

    async def receive():
        pytest.fail("the body was read")

    async def send(message):
        messages.append(message)

    await app(scope | {"headers": [(b"host", b"localhost"), *headers]}, receive, send)
    return messages[0]["status"]


def test_jobs_run_in_order_and_full_queue_is_refused(client, output_directory):
    job_ids = [start_blocking_job(client), submit_job(client), submit_job(client)]
    running_job = client.get("/api/jobs").json()["running"]
    assert running_job["progress"] == {"stage": "sample", "detail": "step 2 of 4", "fraction": 0.45}
    assert running_job["files"] == [] and not (output_directory / job_ids[0]).exists()
    assert client.get(f"/api/jobs/{job_ids[0]}/files/views.png").status_code == 404
    assert "the queue is full (2 jobs)" in post_job(client).json()["detail"]
    assert client.portal.call(call_without_body, client.app, []) == 429

    release_job(output_directory, job_ids[0])
    jobs = [wait_for_job(client, job_id) for job_id in job_ids]
    assert [job["status"] for job in jobs] == ["succeeded"] * 3
    times = [job[key] for job in jobs for key in ("started_at", "finished_at")]
    assert times == sorted(times)
    page = client.get("/api/jobs", params={"offset": 1, "limit": 2}).json()
    assert [job["id"] for job in page["jobs"]] == job_ids[1::-1] and page["total"] >= 3


def test_cancelled_job_leaves_no_files_and_keeps_the_worker(client, output_directory, monkeypatch):
    monkeypatch.setattr(runner, "CANCEL_TIMEOUT", TIMEOUT)
    worker_pid = get_worker_pid(client)
    job_ids = [start_blocking_job(client), submit_job(client)]
    for job_id in reversed(job_ids):
        assert client.delete(f"/api/jobs/{job_id}").json()["status"] == "cancelled"
    assert get_worker_pid(client) == worker_pid
    for job_id in job_ids:
        assert wait_for_job(client, job_id)["status"] == "cancelled" and not (output_directory / job_id).exists()

    assert client.post(f"/api/jobs/{job_ids[1]}/retry").status_code == 202
    assert wait_for_job(client, job_ids[1])["status"] == "succeeded"
    assert client.post(f"/api/jobs/{job_ids[1]}/cancel").json()["status"] == "succeeded"
    assert client.post(f"/api/jobs/{job_ids[1]}/retry").status_code == 409


def test_cancelling_unresponsive_job_replaces_the_worker(client, monkeypatch):
    monkeypatch.setattr(runner, "CANCEL_TIMEOUT", 0.05)
    worker_pid = get_worker_pid(client)
    client.post(f"/api/jobs/{start_blocking_job(client, 'unresponsive')}/cancel")
    assert get_worker_pid(client) != worker_pid and not psutil.pid_exists(worker_pid)


@pytest.mark.parametrize(
    ("name", "message"),
    [("crash", "the worker process ended with exit status 7"), ("invalid", "invalid.png shows no object")],
)
def test_failure_affects_only_its_job(client, output_directory, name, message):
    failed_id, next_id = submit_job(client, name), submit_job(client)
    job = wait_for_job(client, failed_id)
    assert job["status"] == "failed" and job["error"].startswith(message)
    assert wait_for_job(client, next_id)["status"] == "succeeded" and not (output_directory / failed_id).exists()


def test_removal_keeps_edited_and_added_files(client, output_directory):
    clean_id, edited_id = (wait_for_job(client, submit_job(client))["id"] for _ in range(2))
    (output_directory / edited_id / "views.png").write_text("retouched")
    (output_directory / edited_id / "notes.txt").write_text("private")
    assert client.get(f"/api/jobs/{edited_id}/files/notes.txt").status_code == 404
    assert client.delete(f"/api/jobs/{clean_id}").json() == {"id": clean_id, "status": "removed", "kept_files": []}
    assert client.delete(f"/api/jobs/{edited_id}").json()["kept_files"] == ["notes.txt", "views.png"]
    assert (output_directory / edited_id / "views.png").read_text() == "retouched"
    assert not list(output_directory.rglob(clean_id)) and client.get(f"/api/jobs/{clean_id}").status_code == 404


def test_killed_server_loses_no_job_and_leaves_no_worker(tmp_path):
    with start_server(tmp_path, "scripted") as (process, url), httpx2.Client(base_url=url, trust_env=False) as client:
        finished_job = wait_for_job(client, submit_job(client))
        job_ids = [start_blocking_job(client, "unresponsive"), submit_job(client)]
        workers = psutil.Process(process.pid).children()
        process.kill()

    def has_ended(worker):
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert len(workers) == 2 and wait_until(lambda: all(map(has_ended, workers)))
    assert [path.name for path in tmp_path.glob("[!.]*")] == [finished_job["id"]]
    release_job(tmp_path, job_ids[0])
    with open_client(tmp_path) as client:
        assert wait_for_job(client, finished_job["id"]) == finished_job
        assert [wait_for_job(client, job_id)["files"] for job_id in job_ids] == [["report.json", "views.png"]] * 2
        interrupted_id = start_blocking_job(client)
    record = json.loads((tmp_path / ".acc3d-jobs" / interrupted_id / "job.json").read_text())
    assert (record["status"], record["attempt_count"]) == ("queued", 0)


@pytest.mark.parametrize(
    ("changes", "has_result", "expected_status"),
    [
        ({}, True, "succeeded"),
        ({"status": "running"}, True, "succeeded"),
        ({"status": "running"}, False, "queued"),
        ({"status": "running", "attempt_count": MAX_ATTEMPT_COUNT}, False, "failed"),
        ({"version": 2}, True, None),
        ({"kind": None}, True, None),
    ],
)
def test_stored_job_of_version_1_is_recovered(tmp_path, changes, has_result, expected_status):
    shutil.copytree(STORED_JOBS, tmp_path / ".acc3d-jobs")
    (record_path,) = tmp_path.rglob("job.json")
    record_path.write_text(text := json.dumps(json.loads(record_path.read_text()) | changes))
    if has_result:
        (tmp_path / record_path.parent.name).mkdir()
    store = JobStore(tmp_path)
    store.release_directory()
    if expected_status is None:
        assert store.list_jobs() == [] and record_path.read_text() == text
    else:
        (job,) = store.list_jobs()
        assert (job.status, job.name, job.seed, "mesh.glb" in job.files) == (expected_status, "toy", 3, has_result)


def test_second_server_on_one_directory_is_refused(client, output_directory):
    job_id = start_blocking_job(client)
    with pytest.raises(Acc3DError, match="another acc3d app is using"):
        JobStore(output_directory)
    release_job(output_directory, job_id)
    assert wait_for_job(client, job_id)["status"] == "succeeded"


def test_failure_to_load_the_default_model_releases_the_directory(tmp_path):
    with pytest.raises(Acc3DError, match="could not be downloaded"), open_client(tmp_path, models=[MISSING_MODEL]):
        pass
    JobStore(tmp_path).release_directory()


def test_upload_over_the_limit_is_refused(client):
    assert client.portal.call(call_without_body, client.app, [(b"content-length", b"10001")]) == 413
    chunks = iter([b'--b\r\nContent-Disposition: form-data; name="image"; filename="a.png"\r\n\r\n', bytes(20_000)])
    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    assert client.post("/api/jobs", content=chunks, headers=headers).status_code == 413


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({"Host": "127.0.0.1:7860", "Origin": "http://127.0.0.1:7860", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Host": "[::1]:7860"}, 200),
        ({"Host": "elsewhere.invalid:7860", "Origin": "http://elsewhere.invalid:7860"}, 400),
        ({"Host": "localhost.elsewhere.invalid"}, 400),
        ({"Origin": "http://elsewhere.invalid"}, 403),
        ({"Origin": "http://localhost:3000"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
    ],
)
def test_other_sites_can_neither_read_nor_start_jobs(client, headers, expected_status):
    response = client.get("/api/jobs", headers=headers)
    assert response.status_code == expected_status and "access-control-allow-origin" not in response.headers
    if expected_status != 200:
        assert post_job(client, headers=headers).status_code == expected_status


def test_page_may_be_linked_but_not_framed(client):
    link_response, frame_response = (
        client.get("/", headers={"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": destination})
        for destination in ("document", "iframe")
    )
    assert (link_response.status_code, frame_response.status_code) == (200, 403)
    assert "default-src 'self'" in link_response.headers["content-security-policy"]


def test_token_is_required_for_the_api_and_the_page(tmp_path):
    with open_client(tmp_path, token=TOKEN) as client:
        for path in ("/", "/?token=wrong", "/api/jobs", f"/api/jobs?token={TOKEN}", "/openapi.json", "/static/main.js"):
            assert client.get(path).status_code == 401
        assert post_job(client, headers={"Authorization": "Bearer wrong"}).status_code == 401
        assert post_job(client, headers={"Authorization": f"Bearer {TOKEN}", "Host": "studio"}).status_code == 202
        response = client.get(f"/?token={TOKEN}")
        assert response.url.query == b"" and "HttpOnly" in response.history[0].headers["set-cookie"]
        assert client.get("/api/jobs").json()["total"] == 1
        assert post_job(client, headers={"Origin": "http://localhost:3000"}).status_code == 403


@pytest.mark.parametrize(
    ("host", "has_token"),
    [("127.0.0.1", False), ("localhost", False), ("::1", False), ("0.0.0.0", True), ("", True), ("studio", True)],
)
def test_command_generates_a_token_for_any_address_but_loopback(host, has_token, monkeypatch):
    configs = []
    monkeypatch.delenv("ACC3D_TOKEN", raising=False)
    monkeypatch.setattr(server, "serve_app", lambda config, *_: configs.append(config))  # so nothing listens
    assert main(["app", "--host", host, "--model", "mini", "--model", "acc3d", "--out", "jobs"]) == 0
    monkeypatch.setenv("ACC3D_TOKEN", TOKEN)
    assert main(["app", "--host", host]) == 0
    assert (len(configs[0].token or "") >= 32) == has_token and configs[1].token == TOKEN
    assert (configs[0].models, configs[0].output_directory) == (["mini", "acc3d"], Path("jobs"))


def test_port_in_use_is_reported(tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert main(["app", "--out", str(tmp_path), "--port", str(listener.getsockname()[1])]) == 1
    assert "choose another --port" in capsys.readouterr().err


def test_missing_extra_error_includes_install_command(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert main(["app"]) == 1
    assert 'pip install "acc3d[app]"' in capsys.readouterr().err


@pytest.mark.parametrize(
    ("client_name", "expected"),
    [
        ("../../a b.png", "a b.png"),
        ("C:\\Users\\me\\Ünï 猫.JPG", "Ünï 猫.JPG"),
        ("..", "image"),
        (".hidden\n\x00.png", "hidden.png"),
        ("<b>:.png", "_b__.png"),
        ("猫" * 200 + ".png", "猫" * 40 + ".png"),
    ],
)
def test_upload_name_becomes_one_path_component(client_name, expected):
    assert get_safe_file_name(client_name) == expected


def test_archive_is_flattened_and_limited_by_its_uncompressed_size(tmp_path):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in ("cat/front.png", "../back.png", "__MACOSX/cat/._front.png"):
            archive.writestr(name, bytes(1000))
    paths = save_view_uploads([Upload("cat.zip", buffer)], tmp_path / "views", 2000)
    assert paths == [tmp_path / "views/front.png", tmp_path / "views/back.png"]
    with pytest.raises(Acc3DError, match="exceed the limit"):
        save_view_uploads([Upload("cat.zip", buffer)], tmp_path / "other", 1999)
    with pytest.raises(Acc3DError, match="cannot be read as a ZIP archive"):
        save_view_uploads([Upload("cat.zip", io.BytesIO(b"text"))], tmp_path / "other", 2000)
