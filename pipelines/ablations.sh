#!/usr/bin/env bash
# Train the ablations of the 64 px toy teacher and score them on the validation scans, from the root of a checkout.
# It resumes when run again. For a real teacher, use baselines.py.
#   pipelines/ablations.sh SCANS [NAME ...] [key=value ...]
# SCANS is as for rebuild-mini.sh. The table's differences are from the last NAME. A setting goes to each ablation
# in which it has an effect.
set -euo pipefail
ALL_NAMES=(
    act fast-recipe no-discriminators no-distillation no-warmup plain-recipe regression shared-discriminator
    t-star-200 t-star-600 warmup-only whole-range full
)
scans=${1:?give the directory of scans}
shift
names=() settings=()
for word; do
    [[ $word == -* ]] || word=${word/=/?=}
    [[ $word == *=* ]] && settings+=("$word") || names+=("$word")
done

# Print the settings of the table in docs/ablations.md for the ablation $1: 160 updates in all.
list_table_settings() {
    local t_star=400 warmup_steps=80 edge_steps=80
    case $1 in
    t-star-*) t_star=${1#t-star-} ;;
    whole-range) t_star=999 ;;
    no-warmup) edge_steps=160 ;;
    warmup-only | regression) warmup_steps=160 ;;
    esac
    local candidates=$t_star eighths
    for eighths in 6 4 2 1; do candidates+=,$(((t_star * eighths + 4) / 8)); done
    printf '%s\n' model=mini-teacher-v1 data.root=runs/mini-data/train data.validation=runs/mini-data/validation \
        "warmup.steps?=$warmup_steps" "warmup.pairs?=$((2 * warmup_steps))" "edge.steps?=$edge_steps" 'act.steps?=80' \
        "report.second_timesteps=[$candidates]"
    [[ $1 == *-recipe ]] || printf '%s\n' 'edge.pair?=shared_noise' 'edge.judge_second_step?=0.5'
}

bash "$(dirname "$0")/render-mini.sh" "$scans" runs/mini-data 39 2700 --size 64
for name in "${names[@]:-${ALL_NAMES[@]}}"; do
    mapfile -t table_settings < <(list_table_settings "$name")
    acc3d train "ablations/$name" "${table_settings[@]}" "${settings[@]}" --out "runs/ablations/$name"
    acc3d eval gso "$scans" --list data/scans-validation.txt --directions 4 --seeds 2 --no-mesh \
        --model "runs/ablations/$name" --label "$name" --out runs/ablations/scores
done
