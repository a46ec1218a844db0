#!/usr/bin/env bash
# Runs the CUDA tests, the speed benchmark and then resumable training, in under eight minutes and with no network.
# Usage: scripts/gpu.sh OUTPUT_DIRECTORY [options of "l0defense train"]. Run it again to resume the training.
set -euo pipefail
output_directory=$(realpath -m "${1:?usage: scripts/gpu.sh OUTPUT_DIRECTORY [options of l0defense train]}")
time_limit=450
cd "$(dirname "$0")/.."
mkdir -p "$output_directory"
export PYTHONUNBUFFERED=1

python3 -c 'import torch; print(torch.cuda.get_device_name(), torch.__version__)'
timeout 180 python3 -m pytest -q -n 6 tests/integration/test_gpu.py tests/recovery/test_triton.py \
  tests/layers/test_contract.py tests/utils/test_devices.py | tee "$output_directory/tests.log"
timeout 120 python3 -m benchmarks.speed --only '[targets]' --device cuda | tee "$output_directory/speed.md"
if (($# > 1)); then
  timeout --signal INT $((time_limit - SECONDS)) \
    python3 -m l0defense train --device cuda --output "$output_directory/model.safetensors" "${@:2}"
fi
