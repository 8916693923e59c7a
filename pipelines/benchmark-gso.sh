#!/usr/bin/env bash
# The paper's comparison on GSO: Era3D at 40 steps, and Acc3D at 2. It needs a GPU and the `quality` extra, uses every
# GPU that `accelerate launch` finds, and resumes when run again.
#   pipelines/benchmark-gso.sh ROOT [options of acc3d eval, such as --list FILE]
set -euo pipefail
dataset=${ACC3D_DATASET:-gso}  # benchmark-dtc.sh sets it
root=${1:?give the directory that holds the $dataset objects}
shift

run=(accelerate launch -m acc3d eval "$dataset" "$root" --quality --out "runs/benchmark-$dataset" "$@")
"${run[@]}" --model era3d --steps 40
"${run[@]}" --model acc3d --steps 2
