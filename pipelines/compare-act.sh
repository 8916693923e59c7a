#!/usr/bin/env bash
# Plain consistency training, ACT and ACT-Aug at equal cost on one core. It resumes when run again.
#   pipelines/compare-act.sh CIFAR [OUT]
# CIFAR is an .npz file whose `images` begin with CIFAR-10's first 4,000 training images.
set -euo pipefail
cifar=${1:?give the .npz file of images}
out=${2:-runs/compare-act}
export OMP_NUM_THREADS=1 MKL_NUM_THREADS=1
export MALLOC_TRIM_THRESHOLD_=1000000000 MALLOC_MMAP_THRESHOLD_=1000000000 # glibc then keeps freed memory

mkdir -p "$out"
python - "$cifar" "$out" >"$out/real.json" <<'PYTHON'
import json, sys, numpy, torch
from acc3d.metrics.distributions import FeatureNetwork, compute_distribution_metrics

images, network = numpy.load(sys.argv[1])["images"], FeatureNetwork(None, 32, torch.device("cpu"))
numpy.save(f"{sys.argv[2]}/train.npy", images[:3000])
numpy.save(f"{sys.argv[2]}/held-out.npy", images[3000:4000])
print(json.dumps(compute_distribution_metrics(*network([images[:1000]]), network([images[3000:4000]])[0])))
PYTHON

time acc3d act train act.w=0 augment.enabled=false act.steps=8000 --data "$out/train.npy" --out "$out/plain"
time acc3d act train augment.enabled=false --data "$out/train.npy" --out "$out/act"
time acc3d act train --data "$out/train.npy" --out "$out/act-aug"
# The published pair of the discriminator's optimizer and the penalty's weight, to which tau belongs.
time acc3d act train discriminator.optimizer=radam act.penalty_weight=10 --data "$out/train.npy" --out "$out/act-aug-radam"

for name in plain act act-aug act-aug-radam; do
    acc3d act eval "$out/$name" --data "$out/held-out.npy" --count 1000 >"$out/$name.json"
done
