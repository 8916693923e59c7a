"""Reading a run's settings from YAML files, presets and `key=value` overrides."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

from acc3d.errors import Acc3DError
from acc3d.plugins import is_reference
from acc3d.settings.layers import Layer, LayerParser
from acc3d.settings.schema import collect_settings, find_unused_settings, replace_settings
from acc3d.settings.sweeps import expand_sweep
from acc3d.settings.yaml_text import dump_yaml
from acc3d.training.config import RunConfig, TrainConfig, extend_schema

REFERENCE_KEYS = ("stages", "backbone")  # the settings that may name a `module:Class`


@dataclass(frozen=True)
class SavedConfig:
    """A run's config.yaml that the user did not name. Only a `module:Class` that the user also gave is imported."""

    path: Path
    trusted_references: Collection[str] = ()


def list_presets(schema: type[RunConfig] = TrainConfig) -> dict[str, Path]:
    package_directory = Path(__file__).parents[1]
    installed_directory = package_directory / "presets"  # a wheel's copy of configs/
    preset_directory = installed_directory if installed_directory.is_dir() else package_directory.parent / "configs"
    paths = (path for pattern in schema.presets for path in preset_directory.glob(pattern))
    return {path.relative_to(preset_directory).with_suffix("").as_posix().removeprefix("act/"): path for path in paths}


def _read_file_layers(
    source: str | Path, parser: LayerParser, preset_paths: dict[str, Path], children: tuple[Path, ...] = ()
) -> list[Layer]:
    """Return the layers of a file or a preset, base first. `extends` is resolved beside the file, then as a preset."""
    local_path = children[-1].parent / source if children else Path(source)
    path = local_path if local_path.is_file() else preset_paths.get(str(source).removesuffix(".yaml"))
    if path is None:
        raise Acc3DError(f"{source} is neither a file nor a preset ({', '.join(sorted(preset_paths))})")
    if path.resolve() in children:
        raise Acc3DError(f"{path} extends itself")
    layer, parent_name = parser.parse_file(path)
    if parent_name is None:
        return [layer]
    return [*_read_file_layers(parent_name, parser, preset_paths, (*children, path.resolve())), layer]


def _require_values(layers: list[Layer]) -> None:
    for index, layer in enumerate(layers):
        if missing_keys := layer.required_keys.difference(*(later.values for later in layers[index + 1 :])):
            raise Acc3DError(f"{layer.path} needs a value: add {min(missing_keys)}=...")


def _require_effect(layers: list[Layer], configs: Sequence[RunConfig]) -> None:
    """Reject an explicit setting that has no effect in `configs`, the result after each layer, from its own layer on.

    So a layer may disable a stage whose settings it inherits, or enable one that an earlier layer configured.
    """
    unused_settings = [find_unused_settings(config) for config in configs]
    for index, layer in enumerate(layers):
        unused_keys = layer.explicit_keys.intersection(*unused_settings[index:])
        if keys := [key for key in layer.values if key in unused_keys]:
            location = f"{layer.path}: " if layer.path else ""
            requirement = unused_settings[-1][keys[0]]
            additional_keys = f" Also unused: {', '.join(keys[1:])}" if keys[1:] else ""
            raise Acc3DError(f"{location}{keys[0]} has no effect unless {requirement}: remove it.{additional_keys}")


def _find_references(value: Any) -> list[str]:
    """Return each `module:Class` in the `value` of a setting."""
    return [item for item in (value if isinstance(value, list) else [value]) if item and is_reference(item)]


def list_references(config: RunConfig) -> list[str]:
    return [reference for key in REFERENCE_KEYS for reference in _find_references(getattr(config, key, None))]


def _require_trusted_references(saved_config: SavedConfig, layers: list[Layer]) -> None:
    """Raise if a file names a class that neither the overrides, which are the last layer, nor the caller names."""
    *file_layers, override_layer = layers
    for key in REFERENCE_KEYS:
        trusted_references = {*saved_config.trusted_references, *_find_references(override_layer.values.get(key))}
        for value in (layer.values.get(key) for layer in file_layers):
            if references := [each for each in _find_references(value) if each not in trusted_references]:
                text = f"[{','.join(value)}]" if isinstance(value, list) else value
                raise Acc3DError(
                    f"{saved_config.path} names {references[0]}, and acc3d imports no code that a run's files name. "
                    f"If you trust that class, pass '{key}={text}', or give {saved_config.path} as CONFIG"
                )


def _parse_layers(
    parser: LayerParser,
    schema: type[RunConfig],
    source: RunConfig | SavedConfig | str | Path | None,
    overrides: Sequence[str],
) -> list[Layer]:
    if isinstance(source, RunConfig):
        layers = [LayerParser(source).parse_config(source)]
    else:
        path = source.path if isinstance(source, SavedConfig) else source
        layers = _read_file_layers(path, parser, list_presets(schema)) if path else []
    return [*layers, parser.parse_overrides(overrides)]


def _resolve_schema[Config: RunConfig](
    schema: type[Config], source: Config | SavedConfig | str | Path | None, overrides: Sequence[str]
) -> type[Config]:
    """Return `schema` with a section for each objective of the user's own that any layer's `stages` names."""
    if not issubclass(schema, TrainConfig):
        return schema
    layers = _parse_layers(LayerParser(schema(), REFERENCE_KEYS), schema, source, overrides)
    if isinstance(source, SavedConfig):
        _require_trusted_references(source, layers)
    return extend_schema(schema, (entry for layer in layers for entry in _find_references(layer.values.get("stages"))))


def load_settings[Config: RunConfig](
    schema: type[Config],
    source: Config | SavedConfig | str | Path | None,
    overrides: Sequence[str] = (),
    default_values: dict[str, Any] | None = None,
    *,
    allow_unused: bool = False,
) -> Config:
    """Return the schema's defaults, changed by a YAML file, a preset or a config, and then by `key=value` overrides.

    `default_values`, by dotted key, replace the defaults that the schema has. With `allow_unused`, a setting that has
    no effect is not an error.
    """
    if isinstance(source, RunConfig):
        if not isinstance(source, schema):
            raise Acc3DError(f"config must be a {schema.__name__}, not a {type(source).__name__}")
        schema = type(source)
    schema = _resolve_schema(schema, source, overrides)
    known_keys = collect_settings(schema())
    defaults = replace_settings(schema(), {k: v for k, v in (default_values or {}).items() if k in known_keys})
    layers = _parse_layers(LayerParser(defaults), schema, source, overrides)
    _require_values(layers)
    _, *configs = accumulate((layer.values for layer in layers), replace_settings, initial=defaults)
    if error_message := next(configs[-1].find_errors(), None):
        raise Acc3DError(error_message)
    if not allow_unused:
        _require_effect(layers, configs)
    return configs[-1]


def load_config(
    source: TrainConfig | SavedConfig | str | Path | None = None, overrides: Sequence[str] = ()
) -> TrainConfig:
    """Return the settings of `acc3d train`, without the backbone's defaults. `resolve_config` adds those."""
    return load_settings(TrainConfig, source, overrides)


def list_sweep_runs(source: TrainConfig | str | Path | None, overrides: Sequence[str]) -> dict[str, list[str]]:
    """Return the overrides of each run of a sweep, by its name. If no setting has several values, the name is ""."""
    candidates = (override for override in overrides if not override.startswith(REFERENCE_KEYS))
    if not any("," in override or "[" in override for override in candidates):  # no objective needs to be imported
        return {"": list(overrides)}
    schema = _resolve_schema(type(source) if isinstance(source, TrainConfig) else TrainConfig, source, overrides)
    return expand_sweep(overrides, LayerParser(schema()).types)


def serialize_config(config: RunConfig) -> str:
    """Return `config` as YAML text that `load_settings` reads back unchanged. Write it as UTF-8."""
    return dump_yaml(asdict(config))


def resolve_run_directory(output_directory: str | Path | None, source: object, default_name: str) -> Path:
    if output_directory == "":
        raise Acc3DError("--out is empty: give a directory, or omit the option")
    run_name = Path(source).stem if isinstance(source, str | Path) else default_name
    return Path(output_directory or Path("runs") / run_name).resolve()
