"""The model card of an export: its license, how to load it, its recipe and its metrics."""

import logging
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from itertools import chain, count
from pathlib import Path, PureWindowsPath
from typing import Any, Literal

import yaml
from huggingface_hub import ModelCard, ModelCardData

from acc3d.diffusion.samplers import Sampler
from acc3d.outputs import find_conflicts
from acc3d.training.checkpoints import Checkpoint
from acc3d.training.licenses import CARD_FILE, License

logger = logging.getLogger(__name__)

CARD_FILE_PATTERN = re.compile(r"README(\.latest(-\d+)?)?\.md")
HUB_ID_PATTERN = re.compile(r"(?:\w(?:[\w.-]*\w)?/)?\w(?:[\w.-]{0,94}\w)?", re.ASCII)
UNPUBLISHED_SETTINGS = ("wandb", "class_names")
MODEL_LOCATION = '"."'  # so that a snippet runs as it is, in the export's directory


@dataclass(frozen=True)
class ExportDescription:
    """What a card states. No field may hold a local path, except the settings in `checkpoint`."""

    kind: Literal["pipeline", "packed", "adapter", "act"]
    checkpoint: Checkpoint
    license: License = field(default_factory=License)
    base_model: str | None = None  # the name or Hub id of the model that the run began with
    teacher: str | None = None  # the name under which an adapter refers to its teacher
    is_teacher_named: bool = False  # whether `teacher` loads on any machine
    backbone_name: str | None = None
    is_multi_view: bool = False
    sampler: Sampler | None = None
    is_half: bool = False
    report: Mapping[str, Any] = field(default_factory=dict)  # the run's, if it belongs to `checkpoint`


def is_card(path: Path) -> bool:
    """Return whether `path` has the name of a card. An edited card stays, and blocks no export."""
    return bool(CARD_FILE_PATTERN.fullmatch(path.name))


def choose_card_name(output_directory: Path) -> str:
    """Return README.md or, if the user has written that file, the first name beside it that is replaceable."""
    names = chain([CARD_FILE, "README.latest.md"], (f"README.latest-{index}.md" for index in count(2)))
    name = next(name for name in names if not find_conflicts([output_directory / name]))
    if name != CARD_FILE:
        logger.warning("%s was edited, so it is kept. The new model card is %s", output_directory / CARD_FILE, name)
    return name


def create_model_card(description: ExportDescription) -> ModelCard:
    sections = [
        _describe_model(description),
        _describe_usage(description),
        _describe_license(description),
        _describe_metrics(description),
        _describe_recipe(description.checkpoint),
    ]
    text = "\n\n".join(paragraph for section in sections for paragraph in section)
    return ModelCard(f"---\n{_create_front_matter(description).to_yaml()}\n---\n\n{text}\n")


def _create_front_matter(description: ExportDescription) -> ModelCardData:
    base_model = description.base_model or ""
    is_hub_id = HUB_ID_PATTERN.fullmatch(base_model) and not re.search(r"--|\.\.", base_model)  # the Hub checks it
    tags = ["acc3d", "multi-view" if description.is_multi_view else "image-generation"]
    if not description.checkpoint.is_teacher:
        tags.append("consistency-model" if description.kind == "act" else "distillation")
    if description.kind == "adapter":
        tags += ["lora", "peft"]
    return ModelCardData(
        **asdict(description.license),
        base_model=base_model if is_hub_id else None,
        library_name="acc3d" if description.kind == "packed" else "diffusers",
        pipeline_tag="image-to-3d" if description.is_multi_view else "unconditional-image-generation",
        tags=tags,
    )


def _describe_model(description: ExportDescription) -> list[str]:
    subject = "multi-view diffusion model" if description.is_multi_view else "diffusion model of images"
    if description.kind == "act":
        title = "A one-step image generator"
    elif description.checkpoint.is_teacher:
        title = f"A trained {subject}"
    else:
        title = f"A LoRA that distils a {subject}" if description.kind == "adapter" else f"A distilled {subject}"
    origin = f"from {_quote_inline(description.base_model)}" if description.base_model else "from random weights"
    sentences = [f"Trained with acc3d, {origin}."]
    if description.is_multi_view:
        sentences.append("It generates views of an object from one RGBA image with a transparent background.")
    if sampler := description.sampler:
        sentences.append(f"It samples in {sampler.steps} steps by default.")
    if description.backbone_name:
        sentences.append(f"Its backbone is {_quote_inline(description.backbone_name)}.")
    return [f"# {title}", " ".join(sentences)]


def _describe_usage(description: ExportDescription) -> list[str]:
    sample_line = 'images = pipeline("input.png").images' if description.is_multi_view else "images = pipeline().images"
    paragraphs = ["## Usage", f"Run this in the model's directory, or replace `{MODEL_LOCATION}` with its Hub id."]

    def create_snippet(package: str, class_name: str, arguments: str, *lines: str) -> str:
        header = [f"from {package} import {class_name}", "", f"pipeline = {class_name}.from_pretrained({arguments})"]
        return _quote_block("\n".join([*header, *lines, sample_line]), "python")

    backbone_argument = f", backbone={description.backbone_name!r}"
    if description.kind == "act":
        return [*paragraphs, create_snippet("diffusers", "ConsistencyModelPipeline", MODEL_LOCATION)]
    if description.kind == "packed":
        snippet = create_snippet("acc3d", "Acc3DPipeline", MODEL_LOCATION + backbone_argument)
        return [*paragraphs, snippet, "The UNet is stored in 8 bits, which only acc3d loads."]
    if description.kind == "pipeline":
        snippet = create_snippet("diffusers", "DiffusionPipeline", f"{MODEL_LOCATION}, trust_remote_code=True")
        return [*paragraphs, snippet, "The directory holds the pipeline's code, so acc3d need not be installed."]
    merge_line, teacher = f"pipeline.load_lora_weights({MODEL_LOCATION})", str(description.teacher)
    if not description.is_teacher_named:
        paragraphs[-1] += f" Replace {_quote_inline(repr(teacher))} with the location of the teacher that it is for."
    return [
        *paragraphs,
        create_snippet("acc3d", "Acc3DPipeline", repr(teacher) + backbone_argument, merge_line),
        "`load_lora_weights` merges the LoRA, and sets the sampler and the crop size that it was trained for. It "
        "refuses another teacher. **Do not load the LoRA with peft alone:** that keeps the teacher's sampler, and "
        "gives wrong images.",
        "For a machine without acc3d, first save the teacher together with the pipeline's code:",
        _quote_block(
            "from acc3d import Acc3DPipeline\n\n"
            f'Acc3DPipeline.from_pretrained({teacher!r}{backbone_argument}).save_pretrained("../teacher-pipeline")',
            "python",
        ),
        "That directory needs neither acc3d nor peft:",
        create_snippet("diffusers", "DiffusionPipeline", '"../teacher-pipeline", trust_remote_code=True', merge_line),
    ]


def _describe_license(description: ExportDescription) -> list[str]:
    terms = description.license
    if terms.license != "unknown":
        names = terms.license if isinstance(terms.license, list) else [terms.license_name or terms.license]
        statement = f"These weights stay under their teacher's license: {', '.join(map(_quote_inline, names))}."
        if any("-nc" in name for name in names):
            statement += " It does not allow commercial use."
    elif description.base_model:
        statement = "The license is unknown. These weights stay under their teacher's terms, which acc3d did not find."
    else:
        statement = "The license is unknown: whoever trained this model has not stated one."
    return ["## License", statement, *([_quote_block(terms.attribution, "text")] if terms.attribution else [])]


def _describe_metrics(description: ExportDescription) -> list[str]:
    if not (scores := description.report.get("scores")):
        return []
    metric_names = list(dict.fromkeys(name for row in scores.values() for name in row))
    rows = [["model", *map(_quote_inline, metric_names)], ["---", *["---:"] * len(metric_names)]]
    for model_name, row in scores.items():
        values = (row.get(name) for name in metric_names)
        rows.append([_quote_inline(model_name), *(f"{x:.4g}" if isinstance(x, int | float) else "" for x in values)])
    table = "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows)
    sentences = [f"Measured by the training run on {description.report.get('examples')} held-out examples."]
    if "patch_distance" in metric_names:
        sentences.append("A lower `patch_distance` is better.")
    if "psnr" in metric_names:
        sentences.append("`psnr` is in dB.")
    if outcome := description.report.get("outcome"):
        sentences.append(f"Against the untrained model, the outcome is {_quote_inline(str(outcome))}.")
    if description.is_half or description.kind == "packed":
        sentences.append("The run measured the weights before this export rounded them.")
    return ["## Metrics", " ".join(sentences), table]


def _describe_recipe(checkpoint: Checkpoint) -> list[str]:
    stages = checkpoint.after | {checkpoint.stage: checkpoint.step}
    rows = [f"| {_quote_inline(stage)} | {step_count} |" for stage, step_count in stages.items()]
    settings = {
        name: _remove_paths(value)
        for name, value in checkpoint.config.items()
        if name not in UNPUBLISHED_SETTINGS and (name in stages or not (isinstance(value, dict) and "steps" in value))
    }
    settings_text = yaml.safe_dump(settings, allow_unicode=True, sort_keys=False, default_flow_style=False)
    return [
        "## Recipe",
        "\n".join(["| stage | updates |", "| --- | ---: |", *rows]),
        "The settings at this checkpoint, with each path reduced to its last component:",
        _quote_block(settings_text.rstrip("\n"), "yaml"),
    ]


def _remove_paths(value: Any) -> Any:
    """Return the JSON `value`, with each path of any platform reduced to its last component."""
    if isinstance(value, dict):
        return {key: _remove_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_remove_paths(item) for item in value]
    if isinstance(value, str) and re.match(r"(~[\w.-]*|\.{1,2}|[A-Za-z]:)?[/\\]", value):
        return PureWindowsPath(value.lstrip("/")).name
    return value


def _count_backticks(text: str) -> int:
    """Return the length of the longest run of backticks in `text`."""
    return max(map(len, re.findall("`+", text)), default=0)


def _quote_inline(text: str) -> str:
    """Return a Markdown code span, in which no character of `text` is markup."""
    text = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
    fence = "`" * (_count_backticks(text) + 1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _quote_block(text: str, language: str) -> str:
    fence = "`" * max(3, _count_backticks(text) + 1)
    return f"{fence}{language}\n{text}\n{fence}"
