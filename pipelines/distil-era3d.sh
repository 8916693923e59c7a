#!/usr/bin/env bash
# Distil Era3D on your own meshes with the paper's recipe. It needs a large GPU, and resumes when run again.
#   pipelines/distil-era3d.sh MESHES [key=value ...]
set -euo pipefail
meshes=${1:?give a directory of meshes}
shift

acc3d render "$meshes" --turns 3 --out runs/era3d-data
acc3d train era3d data.root=runs/era3d-data "$@"
acc3d infer data/examples --model era3d --adapter runs/era3d --out runs/era3d/examples
