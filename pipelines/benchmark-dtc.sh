#!/usr/bin/env bash
# The comparison of benchmark-gso.sh, on DTC.
#   pipelines/benchmark-dtc.sh ROOT [options of acc3d eval, such as --list FILE]
ACC3D_DATASET=dtc exec bash "$(dirname "$0")/benchmark-gso.sh" "$@"
