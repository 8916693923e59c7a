#!/usr/bin/env bash
# The bundled models on the test scans, from the root of a checkout. It resumes when run again.
#   pipelines/benchmark-mini.sh SCANS [OUT]
# SCANS holds the Google Scanned Objects that data/scans-test.txt names.
set -euo pipefail
scans=${1:?give the directory of scans}
out=${2:-runs/benchmark-mini}

level=(acc3d eval gso "$scans" --list data/scans-test.txt --directions 2 --seeds 2 --out "$out/level")
"${level[@]}" --model mini-teacher --steps 2 --no-mesh
"${level[@]}" --model mini --steps 1 4 --no-mesh
"${level[@]}" --model mini-teacher
"${level[@]}" --model mini

tilted=(acc3d eval gso "$scans" --list data/scans-test.txt --track tilted --no-mesh --out "$out/tilted")
"${tilted[@]}" --model mini-teacher
"${tilted[@]}" --model mini
