#!/usr/bin/env bash
# Render a small model's data into OUT/train and OUT/validation, from the root of a checkout. It resumes when run again.
#   pipelines/render-mini.sh SCANS OUT TURNS SHAPES [option of acc3d render ...]
# SCANS is as for rebuild-mini.sh.
set -euo pipefail
scans=$1 data=$2 turns=$3 shapes=${4:?give SCANS OUT TURNS SHAPES}
shift 4
render=(acc3d render --rig aligned "$@")

mkdir -p "$data"
find -L "$scans" | sed -E 's|.*/||; s/\.(glb|gltf|obj|ply|stl)$//' > "$data/present.txt"
if grep -Fxf "$data/present.txt" data/scans-train.txt > "$data/train.txt"; then
    "${render[@]}" "$scans" --list "$data/train.txt" --turns "$turns" --augment --seed 2 --out "$data/train"
fi
echo "Training on $(wc -l < "$data/train.txt") of the $(wc -l < data/scans-train.txt) listed scans"
"${render[@]}" --shapes "$shapes" --seed 2 --out "$data/train"
if grep -Fxf "$data/present.txt" data/scans-validation.txt > "$data/validation.txt"; then
    "${render[@]}" "$scans" --list "$data/validation.txt" --turns 7 --out "$data/validation"
else
    "${render[@]}" --shapes 64 --seed 3 --out "$data/validation"
fi
