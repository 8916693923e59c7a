#!/usr/bin/env bash
# Train a teacher and its student like the bundled ones, from the root of a checkout. It resumes when run again.
#   pipelines/rebuild-mini.sh [--gpu] SCANS [key=value ...]
# SCANS holds the meshes that data/scans-*.txt name, or any part of them: Scanned Objects by Google Research, and the
# YCB Object and Model Set (both CC BY 4.0). A setting goes to each training run in which it has an effect.
# The models go in $WEIGHTS.
set -euo pipefail
preset="" data=runs/mini-data-96 turns=39 shapes=9000
if [[ ${1:-} == --gpu ]]; then
    preset=-gpu data=runs/mini-data-gpu turns=79 shapes=35000
    shift
fi
scans=${1:?give the directory of scans}
shift
settings=()
for word; do [[ $word == -* ]] && settings+=("$word") || settings+=("${word/=/?=}"); done
weights=${WEIGHTS:-runs/mini-weights$preset}

bash "$(dirname "$0")/render-mini.sh" "$scans" "$data" "$turns" "${SHAPES:-$shapes}" --size 96 --crop-size 66
acc3d train "mini-teacher$preset" "${settings[@]}"
acc3d export "runs/mini-teacher$preset" --packed --out "$weights/mini-teacher"
acc3d train "mini$preset" "model=$weights/mini-teacher" "${settings[@]}"
acc3d export "runs/mini$preset" --packed --out "$weights/mini"
