"""Model cards, licenses, moved teachers, and rounded exports."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from export_fixtures import BACKBONE_NAMES
from export_helpers import (
    STUDENT_SAMPLER,
    create_lora_run,
    generate_images,
    load_pipeline,
    save_image_teacher,
)
from huggingface_hub import ModelCard
from huggingface_hub.errors import LocalEntryNotFoundError
from PIL import Image

from acc3d import Acc3DError, export, train
from acc3d.cli import main
from acc3d.models.versions import compute_fingerprint
from acc3d.training import checkpoints, licenses
from acc3d.training.checkpoints import Checkpoint
from acc3d.training.licenses import License, find_inherited_license
from acc3d.training.model_card import ExportDescription, create_model_card

CODE_BLOCK_PATTERN = re.compile(r"^(`{3,})(\w+)\n(.*?)\n\1$", re.MULTILINE | re.DOTALL)


def load_card(directory):
    return ModelCard.load(directory / "README.md")


def list_code_blocks(card, language):
    return [text for _, block_language, text in CODE_BLOCK_PATTERN.findall(card.text) if block_language == language]


def run_snippets(directory, image_path, monkeypatch, replacements=None):
    """Run each Python block of a card in its directory, and return the images of those that generate some."""
    monkeypatch.chdir(directory)
    monkeypatch.setattr("diffusers.utils.dynamic_modules_utils.HF_MODULES_CACHE", str(directory.parent / "modules"))
    results = []
    for snippet in list_code_blocks(load_card(directory), "python"):
        for placeholder, value in {'"input.png"': image_path, **(replacements or {})}.items():
            snippet = snippet.replace(placeholder, repr(str(value)))
        variables = {}
        exec(snippet, variables)
        if "images" in variables:
            torch.manual_seed(0)
            exec(snippet.splitlines()[-1], variables)
            results.append(np.asarray(variables["images"]))
    return results


@pytest.fixture
def teacher(image_teacher, tmp_path):
    return Path(shutil.copytree(image_teacher, tmp_path / "my-teacher"))


def test_card_has_recipe_and_only_its_checkpoints_metrics(tiny_run, tmp_path, toy_image, monkeypatch):
    card, report = load_card(tiny_run / "pipeline"), json.loads((tiny_run / "report.json").read_text())
    assert (card.data.library_name, card.data.pipeline_tag, card.data.license) == (
        "diffusers",
        "image-to-3d",
        "unknown",
    )
    assert card.data.base_model is None and "distillation" in card.data.tags
    assert "| `teacher` | 4 |\n| `warmup` | 4 |\n| `edge` | 4 |" in card.text
    for name, scores in report["scores"].items():
        assert f"| `{name}` | {scores['patch_distance']:.4g} | {scores['psnr']:.4g} |" in card.text
    (settings,) = map(yaml.safe_load, list_code_blocks(card, "yaml"))
    assert settings["edge"]["distillation_weight"] == 0.25 and "act" not in settings
    assert re.fullmatch(r"data\d+", settings["data"]["root"]) and str(tiny_run.parent) not in card.content

    assert "## Metrics" not in load_card(tiny_run / "teacher").text
    earlier_export = export(checkpoints.list_checkpoints(tiny_run, "warmup")[-1], tmp_path / "warmup")
    assert "## Metrics" not in load_card(earlier_export).text and "`edge`" not in load_card(earlier_export).text
    assert [images.shape for images in run_snippets(earlier_export, toy_image, monkeypatch)] == [(12, 32, 32, 3)]


def test_snippets_of_pipeline_and_adapter_give_same_images(teacher, tmp_path, monkeypatch):
    run_directory = create_lora_run(tmp_path / "run", teacher)
    (expected,) = run_snippets(export(run_directory, tmp_path / "pipeline"), None, monkeypatch)
    adapter_directory = export(run_directory, tmp_path / "adapter", adapter=True)
    results = run_snippets(adapter_directory, None, monkeypatch, {"'my-teacher'": teacher})
    assert len(results) == 2 and all(np.array_equal(images, expected) for images in results)
    metadata = load_card(adapter_directory).data
    assert (metadata.base_model, metadata.pipeline_tag) == ("my-teacher", "unconditional-image-generation")
    assert "lora" in metadata.tags
    (packed_images,) = run_snippets(export(run_directory, tmp_path / "packed", packed=True), None, monkeypatch)
    assert packed_images.shape == expected.shape and load_card(tmp_path / "packed").data.library_name == "acc3d"


def test_act_export_has_card(stored_runs, tmp_path, monkeypatch):
    directory = export(stored_runs / "act", tmp_path / "export")
    card = load_card(directory)
    assert card.data.pipeline_tag == "unconditional-image-generation" and "| `act` | 2 |" in card.text
    assert [len(images) for images in run_snippets(directory, None, monkeypatch)] == [1]
    assert not re.search(r": ['\"]?/", card.text)
    with pytest.raises(Acc3DError, match="can be packed"):
        export(stored_runs / "act", tmp_path / "packed", packed=True)


@pytest.mark.parametrize("text", ["```\n# title", "<img src=x> {{ 7 * 7 }} | `a`", "a: b\n---\nc", "café \udce9"])
def test_card_keeps_user_text_as_text(text):
    config = {"note": text, "roots": ["/home/me/a", "~/b", "../c", "C:\\me\\d"], "wandb": "private-project"}
    description = ExportDescription("pipeline", Checkpoint("edge", 1, {}, "./base", [], config), base_model=text)
    card = ModelCard(create_model_card(description).content.encode().decode())
    assert card.data.base_model is None  # the Hub would reject it
    assert [*map(yaml.safe_load, list_code_blocks(card, "yaml"))] == [{"note": text, "roots": list("abcd")}]
    markup = re.sub(r"(`+).*?(?<!`)\1(?!`)", "", CODE_BLOCK_PATTERN.sub("", card.text))
    assert not re.search(r"title|<img|a: b|caf|`", markup)


def test_student_inherits_license_after_teacher_is_deleted(teacher, tmp_path):
    terms = {"license": "other", "license_name": "lab-terms", "license_link": "LICENSE"}
    (teacher / "README.md").write_text(f"---\n{yaml.safe_dump(terms)}---\n", "utf-8-sig", newline="\r\n")
    (teacher / "LICENSE").write_text("Research only.")
    run_directory = create_lora_run(tmp_path / "run", teacher)
    shutil.rmtree(teacher)
    for adapter in (False, True):
        directory = export(run_directory, tmp_path / f"export-{adapter}", adapter=adapter)
        assert terms.items() <= load_card(directory).data.to_dict().items()
        assert (directory / "LICENSE").read_text() == "Research only."


@pytest.mark.parametrize(
    ("model", "base", "cards", "backbone_license", "expected"),
    [
        ("/gone", "./base", {"base": "license: MIT"}, "AGPL-3.0", "mit"),
        ("/gone", "./base", {"base": "tags: [a]"}, "AGPL-3.0", "agpl-3.0"),
        ("/gone", "./base", {"base": "license: [unclosed"}, "AGPL-3.0", "unknown"),
        ("/gone", "./base", {}, None, "unknown"),
        ("/gone", "./base", {}, "Our own terms", "other"),
        ("/gone", "./teacher", {"teacher": "license: mit", "base": "license: gpl-3.0"}, None, "mit"),
        ("/gone", "./teacher", {"base": "license: gpl-3.0"}, None, "gpl-3.0"),
        ("/gone", "./teacher", {}, "AGPL-3.0", "unknown"),
        ("mini-teacher", "./teacher", {}, None, "apache-2.0"),
        ("era3d", "era3d", {}, None, "agpl-3.0"),
        ("google/ddpm-cifar10-32", "./base", {}, None, "apache-2.0"),
    ],
)
def test_license_lookup(tmp_path, model, base, cards, backbone_license, expected):
    for name, front_matter in cards.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "README.md").write_text(f"---\n{front_matter}\n---\n")
    checkpoint = Checkpoint("edge", 1, {}, base, [], {"model": model})
    assert find_inherited_license(tmp_path, checkpoint, tmp_path / base, backbone_license).license == expected


def test_credit_of_bundled_teacher_passes_through_cards(tmp_path):
    checkpoint = Checkpoint("teacher", 1, {}, "mini-teacher", [], {"model": "mini-teacher"}, is_teacher=True)
    terms = find_inherited_license(tmp_path, checkpoint, tmp_path, None)
    create_model_card(ExportDescription("pipeline", checkpoint, terms)).save(tmp_path / "base/README.md")
    checkpoint = replace(checkpoint, base="./base", config={"model": "/gone"})
    assert find_inherited_license(tmp_path, checkpoint, tmp_path / "base", None) == terms
    assert "Scanned Objects by Google Research" in terms.attribution


def test_card_of_hub_teacher_is_downloaded(teacher, tmp_path, monkeypatch):
    def download_card(repository_id, file_name):
        if repository_id != "someone/model":
            raise LocalEntryNotFoundError("offline")
        (tmp_path / file_name).write_text("---\nlicense: cc-by-nc-4.0\n---\n")
        return str(tmp_path / file_name)

    monkeypatch.setattr(licenses, "hf_hub_download", download_card)
    (tmp_path / "base").mkdir()
    licenses.copy_license("someone/model", teacher, tmp_path / "base")
    assert load_card(tmp_path / "base").data.license == "cc-by-nc-4.0"
    assert licenses.read_license("someone/model", teacher) == License("cc-by-nc-4.0")
    assert licenses.read_license("someone/unreachable", teacher) == License("unknown")


def test_edited_cards_survive_export_and_resume(tiny_settings, tmp_path, monkeypatch):
    monkeypatch.setattr("acc3d.training.validation.Validator.create_contact_sheet", lambda *_: Image.new("RGB", (1, 1)))
    run_directory = train(None, [*tiny_settings, "stages=[teacher]", "teacher.steps=1"], out=tmp_path / "run").parent
    directory = run_directory / "pipeline"
    (directory / "README.md").write_text("mine")
    train(None, ["teacher.steps=2"], out=run_directory)
    assert "| `teacher` | 2 |" in (directory / "README.latest.md").read_text()
    (directory / "README.latest.md").write_text("also mine")
    export(run_directory, directory)
    assert [(directory / name).read_text() for name in ("README.md", "README.latest.md")] == ["mine", "also mine"]
    assert "| `teacher` | 2 |" in (directory / "README.latest-2.md").read_text()

    (directory / "README.md").unlink()
    export(run_directory, directory)
    assert sorted(path.name for path in directory.glob("*.md")) == ["README.latest.md", "README.md"]


def test_moved_teacher_is_checked_by_content(teacher, tmp_path, capsys):
    run_directory = create_lora_run(tmp_path / "run", teacher, base=str(teacher))  # as earlier releases stored it
    expected = generate_images(load_pipeline(export(run_directory, tmp_path / "before")), None)
    moved_teacher = teacher.rename(tmp_path / "moved")
    command = ["export", str(run_directory), "--out", str(tmp_path / "after")]
    assert main(command) == 1 and re.search("is missing from .*--model PATH", capsys.readouterr().err)
    assert main([*command, "--model", str(save_image_teacher(tmp_path / "other", seed=1))]) == 1
    assert "has other weights" in capsys.readouterr().err and not (tmp_path / "after").exists()
    assert main([*command, "--model", str(moved_teacher)]) == 0
    assert np.array_equal(generate_images(load_pipeline(tmp_path / "after"), None), expected)
    assert not any(bytes(tmp_path) in path.read_bytes() for path in (tmp_path / "after").rglob("*.*"))


def test_user_backbone_is_imported_only_on_request(teacher, tmp_path, monkeypatch):
    source = "from acc3d.backbones.unet2d import UNet2DBackbone\nclass Mine(UNet2DBackbone):\n    name = 'mine'\n"
    (tmp_path / "export_test_backbone.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    run_directory = create_lora_run(tmp_path / "run", teacher, "export_test_backbone:Mine")
    with pytest.raises(Acc3DError, match="pass --backbone export_test_backbone:Mine"):
        export(run_directory, tmp_path / "export")
    with pytest.raises(Acc3DError, match="was trained with the backbone export_test_backbone:Mine, not unet2d"):
        export(run_directory, tmp_path / "export", backbone="unet2d")
    options = ["--out", str(tmp_path / "export"), "--backbone", "export_test_backbone:Mine"]
    assert main(["export", str(run_directory), *options]) == 0
    with pytest.raises(Acc3DError, match="imports no code that a file names"):
        load_pipeline(tmp_path / "export")


@pytest.mark.parametrize(("name", "packed"), [*((name, True) for name in BACKBONE_NAMES), ("unet2d", False)])
def test_rounded_exports_keep_backbone_and_weights(name, packed, model_directories, tmp_path, toy_image):
    teacher_directory = model_directories[name]
    teacher = load_pipeline(teacher_directory, backbone=name)
    run_directory = create_lora_run(tmp_path / "run", teacher_directory, teacher=teacher, base=str(teacher_directory))
    pipeline = load_pipeline(export(run_directory, tmp_path / "export", half=True, packed=packed))
    assert (pipeline.config.backbone_name, pipeline.choose_sampler()) == (name, STUDENT_SAMPLER)
    actual, expected = pipeline.unet.conv_in.weight, teacher.unet.conv_in.weight  # it has no LoRA
    assert (actual - expected).abs().max() <= expected.abs().max() * (1 / 200 if packed else 2**-11)
    assert generate_images(pipeline, toy_image, num_inference_steps=1).std() > 0


def test_weights_beyond_float16_are_refused(teacher, tmp_path):
    pipeline = load_pipeline(teacher)
    pipeline.unet.conv_norm_out.bias.fill_(1e5)
    pipeline.save_pretrained(teacher)
    with pytest.raises(Acc3DError, match=r"conv_norm_out\.bias exceeds the range of float16: drop --half"):
        export(create_lora_run(tmp_path / "run", teacher), tmp_path / "export", half=True)


def test_fingerprint_needs_no_particular_layer_names():
    assert compute_fingerprint({"b.weight": torch.ones(2), "b.bias": torch.ones(1), "a.weight": torch.zeros(1)}) == [
        0,
        1,
        1,
    ]
