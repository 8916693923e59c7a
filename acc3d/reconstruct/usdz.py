"""USDZ, with a UsdPreviewSurface material. The levels of detail are the variants of the set `LOD`."""

import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from acc3d.extras import import_optional_module
from acc3d.reconstruct.atlas import UnwrappedMesh
from acc3d.reconstruct.bake import Textures
from acc3d.reconstruct.gltf import ROUGHNESS
from acc3d.reconstruct.placement import Placement

LAYER_FILE, COLOR_FILE, NORMAL_MAP_FILE = "object.usdc", "color.png", "normal.png"
ARCHIVE_TIMESTAMP = 946_728_000  # a constant modification time, so that equal meshes give equal files


def require_usd() -> None:
    """Raise `Acc3DError` if the `usd` extra is not installed."""
    import_optional_module("pxr.Usd", "usd")


def encode_usdz(textures: Textures, placement: Placement) -> bytes:
    require_usd()
    from pxr import Sdf

    with tempfile.TemporaryDirectory(prefix="acc3d-usdz-") as temporary_directory:
        directory = Path(temporary_directory)
        stage = _build_stage(textures, placement)  # it owns its root layer, so it must outlive the export
        stage.GetRootLayer().Export(str(directory / LAYER_FILE))
        for name, content in zip((COLOR_FILE, NORMAL_MAP_FILE), textures.png_files, strict=True):
            (directory / name).write_bytes(content)
        with Sdf.ZipFileWriter.CreateNew(str(directory / "object.usdz")) as archive:
            for name in (LAYER_FILE, COLOR_FILE, NORMAL_MAP_FILE):  # the first file is the root layer
                os.utime(directory / name, (ARCHIVE_TIMESTAMP, ARCHIVE_TIMESTAMP))
                archive.AddFile(str(directory / name), name)
        return (directory / "object.usdz").read_bytes()


def _build_stage(textures: Textures, placement: Placement) -> Any:
    from pxr import Usd, UsdGeom, UsdShade

    stage = Usd.Stage.CreateInMemory()
    UsdGeom.SetStageUpAxis(stage, UsdGeom.Tokens.y)
    UsdGeom.SetStageMetersPerUnit(stage, UsdGeom.LinearUnits.meters)
    root = UsdGeom.Xform.Define(stage, "/object").GetPrim()
    stage.SetDefaultPrim(root)
    Usd.ModelAPI(root).SetKind("component")
    mesh = UsdGeom.Mesh.Define(stage, "/object/mesh")
    mesh.CreateSubdivisionSchemeAttr(UsdGeom.Tokens.none)
    UsdShade.MaterialBindingAPI.Apply(mesh.GetPrim()).Bind(_define_material(stage, "/object/surface"))
    if len(textures.atlas.levels) == 1:
        _set_geometry(mesh, textures.atlas.levels[0], placement)
        return stage
    variant_set = root.GetVariantSets().AddVariantSet("LOD")
    for index, level in enumerate(textures.atlas.levels):
        variant_set.AddVariant(f"LOD{index}")
        variant_set.SetVariantSelection(f"LOD{index}")
        with variant_set.GetVariantEditContext():
            _set_geometry(mesh, level, placement)
    variant_set.SetVariantSelection("LOD0")
    return stage


def _set_geometry(mesh: Any, level: UnwrappedMesh, placement: Placement) -> None:
    from pxr import Sdf, UsdGeom, Vt

    points = placement.transform_points(level.mesh.vertices).astype(np.float32)
    mesh.CreatePointsAttr(Vt.Vec3fArray.FromNumpy(points))
    mesh.CreateExtentAttr(Vt.Vec3fArray.FromNumpy(np.stack([points.min(axis=0), points.max(axis=0)])))
    mesh.CreateFaceVertexCountsAttr(Vt.IntArray.FromNumpy(np.full(len(level.faces), 3, np.int32)))
    mesh.CreateFaceVertexIndicesAttr(Vt.IntArray.FromNumpy(level.mesh.faces.astype(np.int32).ravel()))
    mesh.CreateNormalsAttr(Vt.Vec3fArray.FromNumpy(level.normals[level.faces.ravel()].astype(np.float32)))
    mesh.SetNormalsInterpolation(UsdGeom.Tokens.faceVarying)
    uv = UsdGeom.PrimvarsAPI(mesh).CreatePrimvar("st", Sdf.ValueTypeNames.TexCoord2fArray, UsdGeom.Tokens.faceVarying)
    uv.Set(Vt.Vec2fArray.FromNumpy(level.uv.astype(np.float32)))
    uv.SetIndices(Vt.IntArray.FromNumpy(level.faces.astype(np.int32).ravel()))


def _define_material(stage: Any, path: str) -> Any:
    from pxr import Sdf, UsdShade

    types = Sdf.ValueTypeNames

    def define_shader(name: str, shader_id: str, **inputs: tuple[Any, Any]) -> Any:
        shader = UsdShade.Shader.Define(stage, f"{path}/{name}")
        shader.CreateIdAttr(shader_id)
        for input_name, (value_type, value) in inputs.items():
            shader_input = shader.CreateInput(input_name, value_type)
            (shader_input.ConnectToSource if isinstance(value, UsdShade.Output) else shader_input.Set)(value)
        return shader

    def define_texture(name: str, file_name: str, color_space: str, **inputs: tuple[Any, Any]) -> Any:
        inputs |= {"file": (types.Asset, f"./{file_name}"), "sourceColorSpace": (types.Token, color_space)}
        inputs |= {"st": (types.Float2, uv), "wrapS": (types.Token, "clamp"), "wrapT": (types.Token, "clamp")}
        return define_shader(name, "UsdUVTexture", **inputs).CreateOutput("rgb", types.Float3)

    material = UsdShade.Material.Define(stage, path)
    uv_reader = define_shader("uv", "UsdPrimvarReader_float2", varname=(types.String, "st"))
    uv = uv_reader.CreateOutput("result", types.Float2)
    decoding = {"scale": (types.Float4, (2, 2, 2, 1)), "bias": (types.Float4, (-1, -1, -1, 0))}
    surface = define_shader(
        "shader",
        "UsdPreviewSurface",
        diffuseColor=(types.Color3f, define_texture("color", COLOR_FILE, "sRGB")),
        normal=(types.Normal3f, define_texture("normal", NORMAL_MAP_FILE, "raw", **decoding)),
        metallic=(types.Float, 0.0),
        roughness=(types.Float, ROUGHNESS),
    )
    material.CreateSurfaceOutput().ConnectToSource(surface.CreateOutput("surface", types.Token))
    return material
