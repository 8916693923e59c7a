"""The `acc3d act` subcommands, on a tiny model."""

import json
import shlex
import shutil

import numpy as np
import pytest
import torch
from diffusers import ConsistencyModelPipeline
from PIL import Image
from safetensors.torch import load_file, save_file

from acc3d import Acc3DError, sample, train
from acc3d.act import api, training
from acc3d.cli import main
from acc3d.data.image_dataset import ImageDataset
from acc3d.metrics.inception import Inception
from acc3d.outputs import MANIFEST_FILE, OutputConflictError
from acc3d.rng import create_seeded_generator
from acc3d.training import checkpoints

TINY_OVERRIDES = [
    "generator.size=8",
    "generator.widths=[8,16]",
    "generator.groups=2",
    "generator.head_width=8",
    "act.steps=4",
]
TINY_OVERRIDES += [
    "generator.classes=2",
    "act.batch_size=2",
    "act.penalty_every?=2",
    "augment.enabled?=true",
    "augment.step?=0.5",
]
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 8, 3), dtype=np.uint8)


@pytest.fixture(autouse=True)
def reduce_sizes(monkeypatch):
    monkeypatch.setattr("acc3d.act.networks.ProjectedDiscriminator.WIDTHS", (4, 8, 16, 32))
    monkeypatch.setattr(training, "PREVIEW_GRID_SIZE", 2)


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    for index, pixels in enumerate(PIXELS):
        (directory / "ab"[index // 3]).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(directory / "ab"[index // 3] / f"{index}.png")
    (directory / "a/._0.png").write_text("AppleDouble metadata")
    return directory


@pytest.fixture(scope="module")
def trained_run(image_directory, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("act")
    assert (
        main(
            [
                "act",
                "train",
                *TINY_OVERRIDES[:2],
                "--data",
                str(image_directory),
                *TINY_OVERRIDES[2:],
                "--out",
                str(output_directory),
            ]
        )
        == 0
    )
    return output_directory


def test_directory_and_array_file_load_same_dataset(image_directory, tmp_path):
    np.savez(tmp_path / "set.npz", images=PIXELS, labels=[0, 0, 0, 1, 1, 1])
    for source in (image_directory, tmp_path, tmp_path / "set.npz"):
        dataset = ImageDataset(source, 8)
        assert np.array_equal(dataset.read_images(range(6)), PIXELS) and dataset.labels.tolist() == [0] * 3 + [1] * 3


@pytest.mark.parametrize(
    ("write_data", "message"),
    [
        (lambda directory: None, "contains no image files"),
        (lambda directory: (directory / "cat.png").write_bytes(b"\x89PNG"), "cat.png"),
        (lambda directory: np.save(directory / "a.npy", PIXELS / 255), "must contain uint8"),
        (lambda directory: np.save(directory / "a.npy", np.array([{}])), "cannot be read as arrays"),
        (lambda directory: np.save(directory / "a.npy", PIXELS), "has no classes"),
    ],
)
def test_invalid_data_raises_before_run_directory_is_created(write_data, message, tmp_path):
    write_data(tmp_path)
    with pytest.raises(Acc3DError, match=message):
        api.train(None, TINY_OVERRIDES, data=tmp_path, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("override", ["discriminator.conditional=true", "discriminator.kind=projected"])
def test_each_discriminator_trains_and_resumes_exactly(image_directory, tiny_resnet, override, tmp_path):
    overrides = [
        *TINY_OVERRIDES,
        override,
        f"discriminator.backbone?={tiny_resnet}",
        "discriminator.backbone_size?=64",
    ]
    for name, max_steps in [("uninterrupted", None), ("resumed", 3), ("resumed", None)]:
        api.train(None, overrides, data=image_directory, out=tmp_path / name, max_steps=max_steps)
    uninterrupted, resumed = (
        checkpoints.read_state(checkpoints.find_checkpoint(tmp_path / name)[1]) for name in ("uninterrupted", "resumed")
    )
    torch.testing.assert_close(uninterrupted, resumed, atol=0, rtol=0)
    assert json.loads((tmp_path / "uninterrupted/log.jsonl").read_text().splitlines()[0])["discriminator_grad_norm"] > 0


def test_legacy_checkpoint_samples_and_resumes_exactly(image_directory, tmp_path):
    legacy_settings = {"generator.scale_shift": False, "discriminator.optimizer": "radam", "act.gap_power": 0}
    overrides = [*TINY_OVERRIDES, *(f"{key}={value}" for key, value in legacy_settings.items())]
    api.train(None, overrides, data=image_directory, out=tmp_path / "uninterrupted")
    api.train(None, overrides, data=image_directory, out=tmp_path / "old", max_steps=2)
    legacy_directory, path = checkpoints.find_checkpoint(tmp_path / "old")
    checkpoint = checkpoints.Checkpoint.read(path)
    for section, name in (key.split(".") for key in legacy_settings):
        del checkpoint.config[section][name]
    checkpoint.save(legacy_directory, checkpoints.read_state(path))
    (legacy_directory / "config.yaml").write_text(json.dumps(checkpoint.config))
    assert api.sample(legacy_directory, tmp_path / "samples", count=1)[0].is_file()
    api.train(legacy_directory / "config.yaml", out=legacy_directory)
    uninterrupted, resumed = (
        checkpoints.read_state(checkpoints.find_checkpoint(tmp_path / name)[1]) for name in ("uninterrupted", "old")
    )
    torch.testing.assert_close(uninterrupted, resumed, atol=0, rtol=0)


def test_multi_view_training_rejects_act_run_directory(trained_run):
    with pytest.raises(Acc3DError, match="a run of `acc3d act train`"):
        train(None, ["stages=[act]"], out=trained_run)


@pytest.mark.parametrize("steps", [1, 3])
def test_diffusers_pipeline_reproduces_samples(trained_run, steps, tmp_path):
    assert main(["act", "sample", str(trained_run), "--count", "3", "--steps", str(steps), "--out", str(tmp_path)]) == 0
    actual = np.asarray(Image.open(tmp_path / "0-000001.png"), dtype=int)
    diffusers_pipeline = ConsistencyModelPipeline.from_pretrained(trained_run / "pipeline")
    expected = diffusers_pipeline(
        class_labels=1, num_inference_steps=steps, generator=create_seeded_generator("picture", 0, 1)
    ).images[0]
    assert len(list(tmp_path.glob("[!.]*"))) == 3 and np.abs(actual - expected).max() <= 1 and actual.std() > 0
    paths = sample(trained_run, tmp_path / "generic", count=2, steps=steps)
    assert np.abs(np.asarray(Image.open(paths[1])) - actual).max() <= 1


@pytest.mark.parametrize("shape", [(8, 8), (21, 30)])
def test_inpainting_preserves_known_pixels_and_ignores_masked_values(trained_run, shape, tmp_path):
    mask, results = np.zeros(shape, bool), []
    mask[2:6, 3:7] = True
    Image.fromarray(mask).save(tmp_path / "mask.png")
    pixels = np.random.default_rng(1).integers(0, 256, (*shape, 3), dtype=np.uint8)
    for masked_value in (0, 255):
        pixels[mask] = masked_value
        Image.fromarray(pixels).save(tmp_path / "in.png")
        output_path = api.inpaint(
            trained_run, tmp_path / "in.png", tmp_path / "mask.png", tmp_path / "out.png", steps=4
        )
        results.append(np.asarray(Image.open(output_path)))
    assert np.array_equal(results[0][~mask], pixels[~mask]) and np.array_equal(*results)
    Image.new("L", (5, 4)).save(tmp_path / "mask.png")
    with pytest.raises(Acc3DError, match="is 5x4, but"):
        api.inpaint(trained_run, tmp_path / "in.png", tmp_path / "mask.png", tmp_path / "out.png")


def test_eval_reports_feature_network_and_zero_fid_on_own_samples(
    trained_run, tiny_resnet, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("acc3d.metrics.distributions.RESNET", str(tiny_resnet))
    api.sample(trained_run, tmp_path, count=12)
    capsys.readouterr()
    assert main(["act", "eval", str(trained_run), "--data", str(tmp_path), "--count", "12"]) == 0
    metrics = json.loads(capsys.readouterr().out)
    assert metrics["feature_network"] == f"{tiny_resnet} at 64 px" and not metrics["standard_network"]
    assert (metrics["fid"], metrics["precision"], metrics["recall"]) == pytest.approx((0, 1, 1), abs=1e-6)


def test_nonstandard_inception_weights_are_rejected(tmp_path):
    save_file({"fc.weight": torch.zeros(1000, 2048)}, tmp_path / "other.safetensors")
    torch.save({"fc.weight": ImageDataset}, tmp_path / "code.pth")
    for name, message in [("other.safetensors", "has 1000 classes"), ("code.pth", "plain tensors")]:
        with pytest.raises(Acc3DError, match=message):
            Inception(tmp_path / name, torch.device("cpu"))


def test_legacy_inception_file_error_has_working_conversion_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    legacy_path = tmp_path / "old weights.pth"
    torch.save({"fc.weight": torch.ones(1008, 2)}, legacy_path, _use_new_zipfile_serialization=False)
    try:
        inception = Inception(legacy_path, torch.device("cpu"))  # earlier versions of torch read it
    except Acc3DError as error:
        _, _, script, *arguments = shlex.split(str(error).splitlines()[-1])
        monkeypatch.setattr("sys.argv", ["-c", *arguments])
        exec(script, {})
        inception = Inception(tmp_path / "converted.pth", torch.device("cpu"))
    assert inception.weights["fc.weight"].sum() == 2016


def write_classes(directory, names):
    """Write one image for each class, with the class's index in `names` as its gray level."""
    for index, name in enumerate(names):
        (directory / name).mkdir(parents=True)
        Image.new("RGB", (8, 8), (index,) * 3).save(directory / name / "image.png")


def get_labels(dataset):
    """Map each image's gray level to its label."""
    return dict(
        zip(dataset.read_images(range(len(dataset)))[:, 0, 0, 0].tolist(), dataset.labels.tolist(), strict=True)
    )


def read_images(directory):
    return {path.name: path.read_bytes() for path in directory.glob("*.png")}


@pytest.fixture
def datasets(monkeypatch):
    """The dataset of each call of `api.train`."""
    recorded_datasets, create_objective = [], training.create_objective

    def record_dataset(generator, discriminator, examples, settings):
        recorded_datasets.append(examples.dataset)
        return create_objective(generator, discriminator, examples, settings)

    monkeypatch.setattr(training, "create_objective", record_dataset)
    return recorded_datasets


@pytest.fixture(scope="module")
def other_model(trained_run, copy_directories):
    directory = copy_directories(trained_run / "pipeline")
    weights_path = directory / "unet/diffusion_pytorch_model.safetensors"
    weights = {name: value.clone() for name, value in load_file(weights_path).items()}
    weights["conv_out.bias"] += 0.5
    save_file(weights, weights_path)
    return directory


def test_class_directories_are_in_numeric_order_and_links_are_followed(tmp_path):
    write_classes(tmp_path / "data", map(str, range(12)))
    (tmp_path / "data/3").rename(tmp_path / "link_target")
    (tmp_path / "data/3").symlink_to(tmp_path / "link_target")
    assert get_labels(ImageDataset(tmp_path / "data", 8)) == {index: index for index in range(12)}


def test_stored_model_keeps_labels_when_class_is_added(datasets, tmp_path):
    data_directory, run_directory = tmp_path / "data", tmp_path / "run"
    write_classes(data_directory, ["1.10", "no", ".later"])
    settings = [*TINY_OVERRIDES, "generator.classes=3", "act.w=0"]
    api.train(None, settings, data=data_directory, out=run_directory, max_steps=1)
    (data_directory / ".later").rename(data_directory / "0")
    pipeline_directory = api.train(out=run_directory, max_steps=2)
    assert get_labels(datasets[-1]) == {0: 0, 1: 1, 2: 2}
    for source in (run_directory, pipeline_directory):
        assert api.load_model(source)[1] == ["1.10", "no", "0"]
    exported_files = filter(lambda path: path.is_file(), pipeline_directory.rglob("*"))
    assert not any(bytes(tmp_path) in path.read_bytes() for path in exported_files)
    with pytest.raises(Acc3DError, match="was trained with class_names"):
        api.train(None, [*settings, "class_names=[a,b]"], data=data_directory, out=run_directory)
    write_classes(data_directory, ["extra"])
    with pytest.raises(Acc3DError, match="no label for the class 'extra'"):
        api.train(out=run_directory)


def test_checkpoint_without_class_names_keeps_lexicographic_order(datasets, tmp_path):
    data_directory, run_directory, settings = tmp_path / "data", tmp_path / "run", [*TINY_OVERRIDES, "act.w=0"]
    write_classes(data_directory, ["10", "2"])
    api.train(None, settings, data=data_directory, out=run_directory, max_steps=1)
    path = checkpoints.find_checkpoint(run_directory)[1]
    checkpoint = checkpoints.Checkpoint.read(path)
    del checkpoint.config["class_names"]
    checkpoint.save(run_directory, checkpoints.read_state(path))
    (run_directory / "config.yaml").unlink()
    write_classes(tmp_path, ["linked"])
    (data_directory / "1").symlink_to(tmp_path / "linked")  # such a checkpoint was trained without it
    api.train(None, settings, data=data_directory, out=run_directory, max_steps=2)
    assert get_labels(datasets[-1]) == {0: 0, 1: 1} and len(datasets[-1]) == 2
    assert api.load_model(run_directory)[1] == ["10", "2"]


def test_generated_outputs_are_excluded_from_dataset(
    trained_run, image_directory, copy_directories, datasets, tmp_path
):
    data_directory = copy_directories(image_directory)
    shutil.copytree(trained_run, data_directory / "earlier-run")
    api.sample(trained_run, data_directory / "a/samples", count=1)
    api.sample(trained_run, data_directory, count=1)
    Image.new("L", (8, 8), 255).save(tmp_path / "mask.png")
    api.inpaint(
        trained_run, data_directory / "a/0.png", tmp_path / "mask.png", data_directory / "b/filled.png", steps=1
    )
    write_classes(data_directory / "benchmark/truth", ["a"])
    (data_directory / "benchmark/benchmark.json").write_text('{"protocol": 1}')
    for max_steps in (1, 2):
        api.train(
            None, [*TINY_OVERRIDES, "act.w=0"], data=data_directory, out=data_directory / "run", max_steps=max_steps
        )
    for dataset in (*datasets, ImageDataset(data_directory, 8)):  # the last is what `act eval` reads
        assert np.array_equal(dataset.read_images(range(len(dataset))), PIXELS) and dataset.class_names == ["a", "b"]


def test_sampling_deletes_samples_of_other_model_or_settings(trained_run, other_model, tmp_path):
    api.sample(trained_run, tmp_path, count=3)
    api.sample(trained_run / "pipeline", tmp_path, count=1, seed=1)
    api.sample(trained_run, tmp_path, count=1)
    assert len(read_images(tmp_path)) == 4
    api.sample(trained_run, tmp_path, count=1, steps=2)
    assert read_images(tmp_path).keys() == {"0-000000.png", "1-000000.png"}
    (tmp_path / "user.png").write_text("user")
    api.sample(other_model, tmp_path, count=1, seed=2)
    assert read_images(tmp_path).keys() == {"2-000000.png", "user.png"}


def test_modified_samples_are_neither_replaced_nor_deleted(trained_run, other_model, tmp_path):
    Image.new("RGB", (8, 8)).save(api.sample(trained_run, tmp_path, count=2)[1])
    expected = read_images(tmp_path)
    for model, count in ((trained_run, 2), (other_model, 1)):
        with pytest.raises(OutputConflictError, match=r"0-000001\.png was modified"):
            api.sample(model, tmp_path, count=count)
    assert read_images(tmp_path) == expected


def test_samples_without_manifest_are_extended_only_by_their_model(trained_run, other_model, tmp_path):
    api.sample(trained_run, tmp_path, count=2)
    for name in (MANIFEST_FILE, ".acc3d-samples.json"):
        (tmp_path / name).unlink()
    with pytest.raises(OutputConflictError, match="no record"):
        api.sample(other_model, tmp_path, count=1, seed=1)
    api.sample(trained_run, tmp_path, count=1, seed=1)
    assert len(read_images(tmp_path)) == 3


def test_inpaint_does_not_replace_user_file(trained_run, image_directory, tmp_path):
    Image.new("L", (8, 8), 255).save(tmp_path / "mask.png")
    (tmp_path / "user.png").write_text("user")
    with pytest.raises(OutputConflictError, match=r"user\.png"):
        api.inpaint(trained_run, image_directory / "a/0.png", tmp_path / "mask.png", tmp_path / "user.png", steps=1)
    assert (tmp_path / "user.png").read_text() == "user"


@pytest.mark.parametrize(
    ("precision", "discriminator"),
    [
        ("bf16", "discriminator.conditional=true"),
        ("fp16", "discriminator.conditional=true"),
        ("bf16", "discriminator.kind=projected"),
    ],
)
def test_training_in_half_precision(precision, discriminator, image_directory, tiny_resnet, tmp_path):
    settings = [*TINY_OVERRIDES, f"precision={precision}", discriminator, "gradient_checkpointing=true"]
    settings += [f"discriminator.backbone={tiny_resnet}", "discriminator.backbone_size=32"] * (
        "projected" in discriminator
    )
    assert (
        main(["act", "train", *settings, "--data", str(image_directory), "--out", str(tmp_path), "--device", "cpu"])
        == 0
    )
    records = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert records[0]["augmentation"] > 0
    assert records[-1]["network_grad_norm"] > 0 and records[-1]["discriminator_grad_norm"] > 0


def test_train_rejects_unknown_device(image_directory, tmp_path, capsys):
    assert (
        main(
            [
                "act",
                "train",
                *TINY_OVERRIDES,
                "--data",
                str(image_directory),
                "--out",
                str(tmp_path),
                "--device",
                "cuda:99",
            ]
        )
        == 1
    )
    assert "cuda:99" in capsys.readouterr().err
