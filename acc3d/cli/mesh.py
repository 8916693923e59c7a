"""Reconstruct a watertight, textured mesh from a directory, a grid, a strip or a sheet of views."""

import argparse
import json
import sys
from pathlib import Path

from acc3d.cli.common import add_mesh_arguments, get_mesh_options, join_face_counts

preprocess_arguments = join_face_counts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument("views", type=Path, metavar="VIEWS", help="a directory of views, or one image of all of them")
    add_argument(
        "--rig",
        metavar="R",
        help="the cameras: era3d, zero123plus, turnaround, cube, or a cameras.json file "
        "(default: the directory's cameras.json, else detected from the file names and the images)",
    )
    add_argument(
        "--out",
        dest="output_path",
        required=True,
        type=Path,
        metavar="FILE",
        help="a .glb, .obj, .usdz, .ply, .stl or .3mf file to write",
    )
    add_mesh_arguments(add_argument)
    add_argument("--turntable", type=Path, metavar="GIF", help="also write a turntable animation of the mesh")
    add_argument("--json", dest="as_json", action="store_true", help="print the whole report, as JSON")


def run_command(args: argparse.Namespace) -> None:
    from acc3d.reconstruct.api import mesh_views

    report = mesh_views(args.views, args.output_path, args.rig, turntable=args.turntable, **get_mesh_options(args))
    for warning in report["input_warnings"]:
        print(f"acc3d: warning: {warning}", file=sys.stderr)
    if cause := report["front_mismatch"]:
        print(f"acc3d: warning: front.png in {args.views} is not used: {cause}", file=sys.stderr)
    if args.as_json:
        print(json.dumps(report, indent=1))
        return
    disagreement = report["disagreement"]
    print(f"Read {args.views}: {report['layout']}, rig {report['rig']}")
    face_counts = " / ".join(f"{face_count:,}" for face_count in report["lod_faces"])
    print(f"Wrote {args.output_path}: {face_counts} faces in {sum(report['seconds'].values()):.1f} s")
    if size := report.get("size_mm"):
        print(
            f"Size {size['width']:,.1f} x {size['height']:,.1f} x {size['depth']:,.1f} mm (width, height, depth), "
            f"volume {report['volume_mm3'] / 1000:,.2f} mL, thinnest wall {report['thinnest_wall_mm']:,.2f} mm, "
            f"overhang {report['overhang_fraction']:.1%} of the surface"
        )
    silhouette_iou, normal_error = disagreement["silhouette_iou"], disagreement["normal_degrees"]
    normal_summary = "" if normal_error is None else f", normal error {normal_error:.1f} degrees"
    print(f"Fit to the views: silhouette IoU {silhouette_iou:.3f}{normal_summary}")
