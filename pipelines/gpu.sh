#!/usr/bin/env bash
# Run the checks that need a GPU, from the root of a checkout. Nothing is downloaded, and acc3d need not be installed.
#   pipelines/gpu.sh OUT [STEP ...]
# The default is every step in ALL_STEPS. Each runs by itself, for at most $STEP_TIMEOUT seconds, writes OUT/STEP.log
# and adds its exit status to OUT/status.tsv. A step that fails does not stop the others.
# The further step `mini` trains larger small models, also on any scans in $SCANS. Repeat it until it ends: it resumes.
# The further steps `ddpm` and `baselines` run the ddpm-cifar10 preset, and the table of baselines and ablations, on the
# images in $CIFAR. They resume too, and download the teacher and two feature networks unless the Hub's cache has them.
set -uo pipefail
ALL_STEPS=(commands bench bench_compiled train_24gb train_fast tests)
output_directory=${1:?usage: pipelines/gpu.sh OUT [STEP ...]}
shift
mkdir -p "$output_directory"
export output_directory PYTHONUNBUFFERED=1

acc3d() { "${PYTHON:-python3}" -m acc3d "$@"; }

run_commands() {
    local work=$output_directory/commands
    acc3d doctor --model mini
    acc3d infer data/examples/toy.png --model mini --out "$work/infer"
    acc3d mesh "$work/infer/toy" --out "$work/meshes/toy.glb"
    acc3d render --shapes 12 --rig aligned --size 96 --crop-size 66 --out "$work/data"
    acc3d check "$work/data"
    acc3d train 'stages=[teacher,warmup,edge,act,lcm,dmd2]' lora.rank=4 precision=bf16 "data.root=$work/data" \
        --max-steps 2 --out "$work/run"
    acc3d export "$work/run" --half --out "$work/export"
    acc3d eval folder "$work/meshes" --model "$work/export" --skip lpips features --out "$work/eval"
    acc3d act train precision=fp16 --data "$work/data" --max-steps 2 --out "$work/act"
    acc3d act sample "$work/act" --count 4 --out "$work/samples"
    acc3d sample --model "$work/act" --count 4 --out "$work/samples"
}

# The benchmark's VAE has random weights, unless $VAE names a directory or a Hub id.
write_benchmark() { acc3d bench --json --device cuda --vae "${VAE:-random}" "${@:2}" > "$output_directory/$1.json"; }
run_bench() { write_benchmark bench; }
run_bench_compiled() { write_benchmark bench_compiled --compile; }
run_train_24gb() { write_benchmark train_24gb --preset era3d-24gb --train-size 512; }
run_train_fast() { write_benchmark train_fast --preset era3d-fast --train-size 512; }
run_tests() { "${PYTHON:-python3}" -m pytest -q tests/test_{fast,infer,pipeline,train}.py; }
run_mini() { WEIGHTS=$output_directory/weights bash pipelines/rebuild-mini.sh --gpu "${SCANS:-$output_directory}"; }

# Their runs take gigabytes, so they are in runs/, and only the results are copied to OUT.
run_ddpm() {
    acc3d train ddpm-cifar10 "data.root=${CIFAR:?set CIFAR to the training images}" --out runs/ddpm-cifar10
    cp runs/ddpm-cifar10/report.json "$output_directory/ddpm-report.json"
    acc3d sample --model runs/ddpm-cifar10 --out "$output_directory/ddpm-samples"
}
run_baselines() {
    PYTHONPATH=. "${PYTHON:-python3}" pipelines/baselines.py "data.root=${CIFAR:?set CIFAR to the training images}"
    cp -r runs/baselines/table runs/baselines/table-1-step "$output_directory"
}

export -f acc3d write_benchmark run_mini run_ddpm run_baselines "${ALL_STEPS[@]/#/run_}"
exit_status=0
(($#)) || set -- "${ALL_STEPS[@]}"
for step in "$@"; do
    SECONDS=0
    timeout "${STEP_TIMEOUT:-540}" bash -exc "run_$step" > "$output_directory/$step.log" 2>&1
    step_status=$?
    printf '%s\texit %d\t%d s\n' "$step" "$step_status" "$SECONDS" | tee -a "$output_directory/status.tsv"
    ((step_status == 0)) || exit_status=1
done
exit "$exit_status"
