"""The page in headless Chromium, and the API, on one server with `mini`.

Set ACC3D_SCREENSHOTS to a directory to save each state of the page, at two widths and in both color schemes.
"""

import argparse
import io
import json
import os
import re
import shutil
import struct
import subprocess
import sys
import zipfile
import zlib
from dataclasses import fields
from pathlib import Path

import httpx2
import numpy as np
import pytest
import trimesh
from app_fakes import MISSING_MODEL, TIMEOUT, TOKEN, start_server, wait_for_job, wait_until
from PIL import Image, ImageDraw
from playwright.sync_api import expect, sync_playwright

from acc3d import Views
from acc3d.app.forms import JobForm
from acc3d.cli import infer as infer_command
from acc3d.cli import main
from acc3d.cli import mesh as mesh_command
from acc3d.mesh_options import MeshOptions
from acc3d.outputs import MANIFEST_FILE
from acc3d.views import VIEW_FILES

FIRST_SEED = 2**64 + 7  # beyond both a JavaScript number and a PyTorch seed
DESKTOP, PHONE = {"width": 1360, "height": 900}, {"width": 375, "height": 740}
MARKUP_NAME = "<img src=x onerror=alert(1)> &amp; 猫"
CHROMIUM_FLAGS = [
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu-compositing",  # both are slower on the software renderer that WebGL uses
    "--disable-gpu-rasterization",
    "--enable-unsafe-swiftshader",
]
# Returns the visible controls and texts that are outside the viewport's width, or below WCAG's contrast of 4.5.
FIND_ILLEGIBLE_ELEMENTS = """() => {
  const context = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const computeLuminance = (colors) => {
    for (context.fillStyle of colors) context.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...context.getImageData(0, 0, 1, 1).data].map((value) => ((value / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const listBackgrounds = (element) =>
    element ? [...listBackgrounds(element.parentElement), getComputedStyle(element).backgroundColor] : [];
  const selector = "button:enabled, input, select, label, summary, p, h1, h2, h3, dt, dd, .tile span";
  return [...document.querySelectorAll(selector)].filter((element) => {
    const box = element.getBoundingClientRect();
    const ratio = computeLuminance([getComputedStyle(element).color]) / computeLuminance(listBackgrounds(element));
    const isOutside = box.left < 0 || box.right > document.documentElement.clientWidth;
    return element.checkVisibility() && (isOutside || Math.max(ratio, 1 / ratio) < 4.5);
  }).map((element) => element.outerHTML.slice(0, 100));
}"""


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("jobs")


@pytest.fixture(scope="module")
def server_url(output_directory):
    with start_server(output_directory, "mini") as (_, url):
        yield url


@pytest.fixture(scope="module")
def client(server_url):
    with httpx2.Client(base_url=server_url, timeout=TIMEOUT, trust_env=False) as client:
        yield client


@pytest.fixture(scope="module")
def browser_page(server_url):
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on the PATH")
    expect.set_options(timeout=1000 * TIMEOUT)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS, timeout=1000 * TIMEOUT)
        page = browser.new_page(viewport=DESKTOP, reduced_motion="reduce")
        page.set_default_timeout(1000 * TIMEOUT)
        page.faults = []
        page.on("pageerror", lambda error: page.faults.append(error.stack))
        page.on("dialog", lambda dialog: page.faults.append(dialog.message))
        page.on("console", lambda entry: "Content Security Policy" in entry.text and page.faults.append(entry.text))
        page.on("request", lambda request: request.url.startswith(server_url) or page.faults.append(request.url))
        yield page
        browser.close()


@pytest.fixture
def page(browser_page, server_url):
    """Return the newly loaded page. A script error, or a request to another host, fails the test."""
    browser_page.faults.clear()
    browser_page.set_viewport_size(DESKTOP)
    if browser_page.url.startswith(server_url):
        browser_page.evaluate("() => sessionStorage.clear()")
    browser_page.goto(server_url)
    expect(browser_page.locator("#activity")).not_to_have_text("Connecting…")
    yield browser_page
    assert browser_page.faults == []


@pytest.fixture(scope="module")
def toy_bytes(toy_image):
    return toy_image.read_bytes()


@pytest.fixture(scope="module")
def toy_job(client, toy_bytes):
    form = {"seed": 3, "faces": 2000, "height": 1.8, "texture_size": 256, "steps": ""}
    response = client.post("/api/jobs", files={"image": ("my toy.png", toy_bytes)}, data=form)
    assert response.status_code == 202, response.text
    return wait_for_job(client, response.json()["id"])


def encode_png(image):
    image.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def create_png_header(side_length):
    chunks = (b"IHDR" + struct.pack(">IIBBBBB", side_length, side_length, 8, 2, 0, 0, 0), b"IDAT")
    encoded = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(encoded)


def check_layout(page, name):
    """Check that everything is legible on a dark phone and a light desktop, and save screenshots if asked to."""
    screenshot_directory = os.environ.get("ACC3D_SCREENSHOTS")
    variants = [(DESKTOP, "dark"), (PHONE, "light")] * bool(screenshot_directory) + [
        (PHONE, "dark"),
        (DESKTOP, "light"),
    ]
    for viewport, color_scheme in variants:
        page.set_viewport_size(viewport)
        page.emulate_media(color_scheme=color_scheme)
        assert page.evaluate(FIND_ILLEGIBLE_ELEMENTS) == []
        if screenshot_directory:
            page.evaluate("() => scrollTo(0, 0)")
            path = Path(screenshot_directory) / f"{name}-{viewport['width']}-{color_scheme}.png"
            page.screenshot(path=path, full_page=True)


def click_button(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def choose_files(page, button_name, contents):
    with page.expect_file_chooser() as chooser:
        click_button(page, button_name)
    chooser.value.set_files(
        [{"name": name, "mimeType": "image/png", "buffer": data} for name, data in contents.items()]
    )


def choose_image(page, name, data):
    choose_files(page, "Choose an image…", {f"{name}.png": data})
    expect(page.locator("#cutout-message")).to_contain_text(f"{name}: ")


def disable_meshing(page):
    page.get_by_text("Sampling options").click()
    page.get_by_label("Views only").check()


def get_selected_id(page):
    return page.locator("#result").get_attribute("data-job-id")


def open_job(page, job):
    page.locator(f"#gallery [data-id='{job['id']}'] button").click()
    expect(page.locator("#viewer")).to_have_attribute("data-job-id", job["id"])


def wait_for_new_result(page, client, previous_id):
    expect(page.locator("#result")).not_to_have_attribute("data-job-id", previous_id)
    job = wait_for_job(client, get_selected_id(page))
    assert job["status"] == "succeeded", job["error"]
    expect(page.locator("#result")).to_have_attribute("data-status", "succeeded")
    return job


def download_file(page, button_name="Download"):
    with page.expect_download() as event:
        click_button(page, button_name)
    return event.value.suggested_filename, Path(event.value.path())


def capture_element(locator):
    return np.asarray(Image.open(io.BytesIO(locator.screenshot())).convert("RGB"), int)


def test_first_visit_by_keyboard(page, client):
    expect(page.locator("#preview-note")).to_contain_text(
        re.compile(r"mini is a preview model.*--model acc3d.*roughly \d+ .* GB")
    )
    check_layout(page, "empty")
    click_button(page, "Download")
    expect(page.locator("#download-form")).to_contain_text("nothing to download yet")
    click_button(page, "Generate")
    expect(page.locator("#image-message")).to_have_text("Choose an image or an example first.")
    check_layout(page, "premature")

    disable_meshing(page)
    page.get_by_role("button", name="Choose an image…").focus()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("#cutout-message")).to_have_text("robot: used its alpha channel.")
    page.get_by_label("Seed", exact=True).press("Enter")
    assert wait_for_new_result(page, client, "")["name"] == "robot"
    expect(page.locator("#views img")).to_have_count(12)
    click_button(page, "Download")
    expect(page.locator("#download-form")).to_contain_text("This job has no mesh")
    check_layout(page, "views-only")


def test_job_directory_is_that_of_infer(client, toy_job, output_directory, toy_image, tmp_path):
    directory = output_directory / toy_job["id"]
    assert toy_job["status"] == "succeeded" and toy_job["progress"]["fraction"] == 1
    assert {*VIEW_FILES, "cameras.json", "input.png", "views.png", "mesh.glb", "turntable.gif"} < set(toy_job["files"])
    assert toy_job["files"] == sorted(path.name for path in directory.glob("[!.]*"))
    assert main(["infer", str(toy_image), "--out", str(tmp_path), "--device", "cpu", "--seed", "3", "--no-mesh"]) == 0
    expected_images = Views.load(tmp_path / "toy").images.astype(int)
    assert np.abs(Views.load(directory).images - expected_images).mean() < 0.01  # thread counts may differ

    response = client.get(f"/api/jobs/{toy_job['id']}/files/mesh.glb")
    assert response.headers["content-disposition"] == "attachment; filename*=utf-8''my%20toy-seed3.glb"
    mesh = trimesh.load_mesh(io.BytesIO(response.content), "glb")
    assert 1500 < len(mesh.faces) <= 2000 and mesh.extents[1] == pytest.approx(1.8, rel=1e-3)


def test_api_and_page_have_every_option_of_the_commands(page):
    flags = set()
    for command in (infer_command, mesh_command):
        command.add_arguments(parser := argparse.ArgumentParser(add_help=False))
        flags |= {flag[2:].replace("-", "_") for action in parser._actions for flag in action.option_strings}
    server_flags, output_flags = {"adapter", "backbone", "device", "fast_decode"}, {"out", "json", "turntable"}
    assert flags - set(JobForm.model_fields) == server_flags | output_flags
    form_names, remesh_names = (
        set(page.eval_on_selector_all(f"#{form_id} [name]", "(controls) => controls.map((control) => control.name)"))
        for form_id in ("new-job", "remesh")
    )
    assert flags - server_flags - output_flags - form_names == {"mask", "point", "exclude"}  # the cutout editor's
    assert remesh_names == {option.name for option in fields(MeshOptions)}


@pytest.mark.parametrize(
    ("form", "field", "message"),
    [
        ({"faces": "5"}, "faces", "faces must be from 100 to 500,000, not 5"),
        ({"faces": "20,000"}, "faces", "faces must be integers separated by spaces"),
        ({"faces": "500", "size_mm": "80", "height": "1"}, "size_mm", "give only one of them"),
        ({"size_mm": "nan"}, "size_mm", "finite"),
        ({"seed": "1.5"}, "seed", "seed must be an integer, not '1.5'"),
        ({"steps": "0"}, "steps", "steps must be an integer from 1 to 250, not 0"),
        ({"timesteps": "5,900"}, "timesteps", "timesteps must descend"),
        ({"crop_size": "97"}, "crop_size", "crop size must be from 1 to 96"),
        ({"point": "600,3"}, "point", "point 600,3 is outside toy.png, which is 512x512"),
        ({"format": "fbx"}, "format", "format must be one of glb"),
        ({"model": "mini-teacher"}, "model", "the server was not started with the model 'mini-teacher'"),
        ({"mask": "data/examples/toy.png"}, "mask", "mask must be an uploaded file"),
        ({"out": "elsewhere"}, "out", "unknown field 'out'"),
        ({"rig": "era3d"}, "rig", "rig does not apply to a job with image"),
    ],
)
def test_invalid_option_is_refused_with_the_message_of_the_command(client, toy_bytes, form, field, message):
    response = client.post("/api/jobs", files={"image": ("toy.png", toy_bytes)}, data=form)
    assert (response.status_code, response.json()["field"]) == (422, field) and message in response.json()["detail"]


def test_invalid_upload_is_refused_and_leaves_no_job(client, toy_bytes, output_directory):
    job_count, state_paths = client.get("/api/jobs").json()["total"], set(output_directory.rglob("*"))
    for field, data, form, message in [
        ("image", b"", {}, "a b.png cannot be read as an image"),
        ("image", toy_bytes[:9000], {}, "a b.png cannot be read as an image"),
        ("image", create_png_header(20_000), {}, "a b.png exceeds the limit of 250 megapixels"),
        ("image", encode_png(Image.new("RGBA", (64, 64))), {}, "a b.png shows no object"),
        ("image", encode_png(Image.new("RGB", (64, 64), "red")), {}, "a b.png shows no object"),
        ("views", b"text", {}, "a b.png"),
        ("views", toy_bytes, {"rig": "acc3d.rigs.era3d:ERA3D_RIG"}, "rig must be one of"),
        ("views", toy_bytes, {"rig": str(output_directory)}, "rig must be one of"),
        ("mask", toy_bytes, {}, "a job needs one of image, views"),
    ]:
        response = client.post("/api/jobs", files={field: ("../a b.png", data)}, data=form)
        assert response.status_code == 422 and response.json()["detail"].startswith(message), response.text
    assert client.get("/api/jobs").json()["total"] == job_count and set(output_directory.rglob("*")) == state_paths


def test_mesh_is_drawn_rotated_and_downloaded(page, toy_job):
    open_job(page, toy_job)
    canvas = page.locator("#viewer")
    initial_pixels = capture_element(canvas)
    assert 0.03 < (np.ptp(initial_pixels, axis=-1) > 50).mean() < 0.5, "expected a colored object on gray"
    canvas.drag_to(canvas, source_position={"x": 200, "y": 150}, target_position={"x": 300, "y": 150})
    dragged_pixels = capture_element(canvas)
    assert np.abs(dragged_pixels - initial_pixels).mean() > 1
    canvas.press("ArrowLeft")
    assert np.abs(capture_element(canvas) - dragged_pixels)[9:-9, 9:-9].mean() > 0.5
    check_layout(page, "result")

    assert download_file(page)[0] == "my toy-seed3.glb"
    page.get_by_label("Format").select_option("obj")
    name, path = download_file(page)
    with zipfile.ZipFile(path) as archive:
        material_name = re.search(r"mtllib (\S+)", archive.read("my toy-seed3.obj").decode())[1]
        assert name == "my toy-seed3.obj.zip" and material_name in archive.namelist()
    page.get_by_label("Format").select_option("zip")
    with zipfile.ZipFile(download_file(page)[1]) as archive:
        assert {"mesh.glb", "mesh.obj", *VIEW_FILES} < set(archive.namelist()) - {MANIFEST_FILE}
        assert MANIFEST_FILE not in archive.namelist()


def test_retouched_view_and_mesh_options_apply_without_sampling(page, client, toy_job, output_directory):
    open_job(page, toy_job)
    form = page.locator("#remesh")
    expect(form.get_by_label("Or height, m")).to_have_value("1.8")
    form.get_by_label("Triangles").fill("5")
    click_button(form, "Apply")
    expect(form.locator(".field:has([name=faces]) + .message")).to_contain_text("faces must be from 100")
    check_layout(page, "invalid-option")

    form.get_by_label("Triangles").fill("600")
    choose_files(page, "Replace view…", {"front.png": b"text"})
    expect(page.locator("#view-message")).to_contain_text("color_front_masked.png cannot be read as an image")
    page.get_by_role("radio", name="back", exact=True).check()
    name, path = download_file(page, "Download view")
    ImageDraw.Draw(view := Image.open(path).copy()).rectangle((42, 42, 54, 54), (255, 0, 255, 255))
    choose_files(page, "Replace view…", {"back copy.png": encode_png(view)})
    job = wait_for_new_result(page, client, toy_job["id"])
    assert (job["kind"], job["source"], job["replaced_views"]) == ("views", toy_job["id"], ["color_back_masked.png"])
    assert job["mesh"]["faces"] <= 600 and name == "color_back_masked.png"
    original, retouched = (Views.load(output_directory / each["id"]) for each in (toy_job, job))
    assert np.any(original.images != retouched.images, axis=(1, 2, 3)).nonzero()[0].tolist() == [9]
    assert np.array_equal(original.front, retouched.front)
    texture = trimesh.load_mesh(output_directory / job["id"] / "mesh.glb").visual.material.baseColorTexture
    assert (np.abs(np.asarray(texture.convert("RGB"), int) - (255, 0, 255)).max(axis=-1) < 40).mean() > 0.002

    expect(page.locator("#viewer")).to_have_attribute("data-job-id", job["id"])
    page.get_by_label("Wireframe").check()
    assert (np.ptp(capture_element(page.locator("#viewer")), axis=-1) > 70).mean() < 0.001
    check_layout(page, "retouched")


def test_own_views_are_meshed(page, client, toy_job, output_directory):
    colors = Views.load(output_directory / toy_job["id"]).colors
    previous_id = get_selected_id(page)
    page.get_by_label("From my views").check()
    click_button(page, "Generate")
    expect(page.locator("#views-message")).to_have_text("Choose your views first.")
    strip = Image.fromarray(np.hstack(list(colors[[0, 2, 3, 4]])))
    choose_files(page, "Choose files…", {"sheet.png": encode_png(strip)})
    page.get_by_label("Cameras").select_option("turnaround")
    page.locator("#new-mesh-fields summary").click()
    page.locator("#new-job").get_by_label("Triangles").fill("1000 300")
    page.locator("#new-job").get_by_label("Texture size").fill("256")
    click_button(page, "Generate")
    job = wait_for_new_result(page, client, previous_id)
    assert (job["name"], job["mesh"]["rig"], job["mesh"]["watertight"]) == ("sheet", "turnaround", True)
    assert Views.load(output_directory / job["id"]).rig.name == "turnaround"
    expect(page.get_by_label("Level of detail").locator("option")).to_have_count(2)
    assert download_file(page)[0] == "sheet.glb"
    check_layout(page, "own-views")


def test_picked_seed_is_highlighted_and_survives_a_reload(page, client, toy_image):
    previous_id = get_selected_id(page)
    choose_image(page, MARKUP_NAME, encode_png(Image.open(toy_image).reduce(2)))
    disable_meshing(page)
    page.get_by_label("Seed", exact=True).fill(str(FIRST_SEED))
    page.get_by_label("Seeds to compare").select_option("3")
    click_button(page, "Generate")
    wait_for_new_result(page, client, previous_id)
    expect(page.locator("#versions img")).to_have_count(12)
    page.locator("#versions button").nth(1).click()
    for _ in range(2):
        expect(page.locator("#result-summary")).to_contain_text(f"seed {FIRST_SEED + 1}")
        expect(page.locator("#versions [aria-current=true]")).to_contain_text(f"seed {FIRST_SEED + 1}")
        expect(page.locator("#gallery [aria-current=true]")).to_contain_text(f"seed {FIRST_SEED + 1}")
        expect(page.locator("#result-title")).to_have_text(MARKUP_NAME)
        expect(page.locator("#cutout-message")).to_contain_text(MARKUP_NAME)
        page.reload()
    expect(page.locator("#result-title")).to_have_text(MARKUP_NAME)
    job_id = get_selected_id(page)
    assert client.get(f"/api/jobs/{job_id}/files/report.json").json()["seed"] == FIRST_SEED + 1
    check_layout(page, "seeds")

    click_button(page, "Delete")
    check_layout(page, "delete")
    click_button(page, "Keep")
    assert client.get(f"/api/jobs/{job_id}").status_code == 200
    click_button(page, "Delete")
    click_button(page, "Delete job")
    expect(page.locator("#versions button")).to_have_count(2)
    assert client.get(f"/api/jobs/{job_id}").status_code == 404


def test_clicks_correct_the_cutout_that_the_job_uses(page, client, output_directory):
    scene, previous_id = Image.new("RGB", (512, 256), "white"), get_selected_id(page)
    ImageDraw.Draw(scene).ellipse((48, 48, 208, 208), "red")
    ImageDraw.Draw(scene).ellipse((304, 48, 464, 208), "blue")
    choose_image(page, "two balls", encode_png(scene))
    expect(page.locator("#cutout-message")).to_contain_text(re.compile("plain background.*2 separate pieces"))
    preview, surface = page.locator("#cutout-preview"), page.locator("#cutout")

    def change_cutout(perform_action):
        """Return whether the left ball, the right ball and the background are kept after `perform_action`."""
        previous_url = preview.get_attribute("src")
        perform_action()
        expect(preview).not_to_have_attribute("src", previous_url)
        pixels = np.asarray(Image.open(io.BytesIO(client.get(preview.get_attribute("src")).content)))
        return (pixels[192, [192, 576, 384]].max(axis=-1) > 200).tolist()

    def click_left_ball():
        surface.click(position={"x": surface.bounding_box()["width"] / 4, "y": surface.bounding_box()["height"] / 2})

    page.get_by_label("Remove a part").check()
    assert change_cutout(click_left_ball) == [False, True, False]
    page.get_by_label("Add a part").check()
    assert change_cutout(click_left_ball) == [True, True, False]
    assert change_cutout(lambda: click_button(page, "Undo click")) == [False, True, False]
    page.get_by_label("Select another object").check()
    for _ in range(2):
        surface.press("Shift+ArrowLeft")
    assert change_cutout(lambda: surface.press("Enter")) == [True, False, False]
    check_layout(page, "cutout")

    disable_meshing(page)
    click_button(page, "Generate")
    job = wait_for_new_result(page, client, previous_id)
    assert Image.open(output_directory / job["id"] / "cutout.png").getbbox() == pytest.approx((48, 48, 208, 208), abs=6)
    ImageDraw.Draw(mask := Image.new("L", scene.size)).ellipse((304, 48, 464, 208), 255)
    assert change_cutout(lambda: choose_files(page, "Use a mask…", {"m.png": encode_png(mask)})) == [False, True, False]
    assert change_cutout(lambda: click_button(page, "Reuse image")) == [True, False, False]


def test_bad_file_and_missing_model_lose_nothing(page, toy_job, toy_bytes):
    open_job(page, toy_job)
    choose_image(page, "toy", toy_bytes)
    choose_files(page, "Choose an image…", {"notes.png": b"text"})
    expect(page.locator("#image-message")).to_contain_text("notes.png cannot be read as an image")
    expect(page.locator("#cutout-message")).to_contain_text("toy: ")
    check_layout(page, "bad-file")

    page.locator("[name=model]").select_option(MISSING_MODEL)
    click_button(page, "Generate")
    expect(page.locator(".field:has([name=model]) + .message")).to_contain_text("could not be downloaded")
    expect(page.locator("#result")).to_have_attribute("data-job-id", toy_job["id"])
    expect(page.locator("#viewer")).to_be_visible()
    expect(page.locator("#cutout")).to_be_visible()
    page.locator("#gallery button").first.click()
    expect(page.locator("#job-error")).to_contain_text("could not be downloaded")
    check_layout(page, "missing-model")


def test_slow_job_shows_progress_and_can_be_stopped(page, client, toy_bytes):
    choose_files(page, "Choose an image…", {"slow.png": toy_bytes, "waiting.png": toy_bytes})
    expect(page.locator("#cutout-message")).to_contain_text("2 images")
    disable_meshing(page)
    click_button(page, "Generate")
    expect(page.locator("#activity")).to_have_text("Sampling, step 2 of 4 · 1 waiting · slow")
    expect(page.locator("#stages [aria-current]")).to_have_text("Sample")
    choose_image(page, "next", toy_bytes)  # the editor does not wait for the queue
    check_layout(page, "running")
    click_button(page, "Cancel")
    expect(page.locator("#placeholder")).to_contain_text("This job was cancelled.")
    expect(page.locator("#activity")).to_have_text("Ready")
    check_layout(page, "cancelled")

    click_button(page, "Run again")
    page.set_viewport_size(PHONE)
    page.locator("footer").scroll_into_view_if_needed()
    expect(page.locator("#activity")).to_contain_text("Sampling")
    expect(page.locator("#activity")).to_be_in_viewport(ratio=1)
    click_button(page, "Stop")
    expect(page.locator("#result")).to_have_attribute("data-status", "cancelled")
    assert [job["status"] for job in client.get("/api/jobs?limit=2").json()["jobs"]] == ["succeeded", "cancelled"]


def test_gallery_is_paged_and_follows_other_clients(page, client):
    image = encode_png(Image.radial_gradient("L").reduce(8))
    job_ids = [client.post("/api/jobs", files={"image": ("slow.png", image)}).json()["id"] for _ in range(19)]
    for job_id in reversed(job_ids):
        client.delete(f"/api/jobs/{job_id}")
    expect(page.locator("#gallery li").first).to_have_attribute("data-id", job_ids[-1])
    click_button(page, "Older")
    expect(page.locator("#gallery li").first).to_have_attribute("data-id", job_ids[0])
    page.context.set_offline(True)
    expect(page.locator("#activity")).to_contain_text("No connection")
    check_layout(page, "disconnected")
    page.context.set_offline(False)
    expect(page.locator("#activity")).to_have_text("Ready")


@pytest.fixture
def second_page(browser_page):
    with browser_page.context.browser.new_page() as page:
        page.set_default_timeout(1000 * TIMEOUT)
        yield page


def test_link_to_a_job_shows_its_turntable_without_webgl(second_page, server_url, toy_job):
    second_page.add_init_script("HTMLCanvasElement.prototype.getContext = () => null")
    second_page.goto(f"{server_url}/#{toy_job['id']}")
    expect(second_page.locator("#result-title")).to_have_text("my toy")
    expect(second_page.locator("#turntable")).to_be_visible()
    expect(second_page.locator("#turntable")).not_to_have_js_property("naturalWidth", 0)


def test_page_asks_for_the_token(second_page, tmp_path):
    with start_server(tmp_path, "token") as (_, url):
        second_page.goto(url)
        check_layout(second_page, "token")
        second_page.get_by_label("Token").fill(TOKEN)
        click_button(second_page, "Open")
        expect(second_page.locator("#activity")).to_have_text("Ready")
        assert TOKEN not in second_page.url


def test_schemathesis_finds_no_server_error(browser_page, client, server_url, toy_bytes, tmp_path):
    browser_page.goto("about:blank")
    image = {"image": ("toy.png", toy_bytes)}
    job_id = wait_for_job(client, client.post("/api/jobs", files=image, data={"mesh": False}).json()["id"])["id"]
    cutout_id = client.post("/api/cutouts", files=image).json()["id"]
    parameters = f"[parameters]\njob_id = {json.dumps(job_id)}\ncutout_id = {json.dumps(cutout_id)}\n"
    (tmp_path / "schemathesis.toml").write_text(parameters)
    options = ["--checks", "not_a_server_error", "--phases", "fuzzing", "--seed", "0", "--max-examples", "12"]
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server_url}/openapi.json", *options]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0 and re.search(r"Tested: 1\d", process.stdout), process.stdout + process.stderr
    assert wait_until(lambda: client.get("/api/jobs").json()["running"] is None)
