#!/usr/bin/env bash
# gpu_check_test.sh BIN: the archive unpacks and runs, with our libraries and the machine's NVIDIA ones.
set -euo pipefail
scripts=$(dirname "$(readlink -f "$0")")/../../scripts
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# exits_with STATUS COMMAND...
exits_with() {
  local status=0
  "${@:2}" || status=$?
  [ $status = "$1" ]
}

LOCKSTEP_BIN=$1 "$scripts/gpu-check" --pack archive.tar.xz
tar -xf archive.tar.xz
test -f gpu-check/python/lockstep/liblockstep_tree.so
mapfile -t nvidia < <(ldd "$1/device_tests" | awk '$1 ~ /^lib(cublas|cudnn|nccl)/ {print $3}')
mkdir -p cuda/lib64
for library in "${nvidia[@]}"; do ln -s "$library" cuda/lib64; done
for own_libc in "" yes; do
  CUDA_HOME=$work/cuda CUDA_VISIBLE_DEVICES="" LOCKSTEP_OWN_LIBC=$own_libc LD_DEBUG=libs LD_DEBUG_OUTPUT=$work/loaded \
    exits_with 77 gpu-check/gpu-check
  grep -q '^skipped  every GPU check' gpu-check-report.txt
  grep -q 'PASSED' gpu-check-report.txt
done
grep -qh 'calling init: .*/gpu-check/libc/libc\.so' loaded.*
for library in gpu-check/lib/*; do
  # Logs that mention oneDNN are our programs'; the others are the shell's tools.
  places=$(grep -l 'libdnnl' loaded.* | xargs grep -h "calling init: .*/${library##*/}")
  if grep -v /gpu-check/lib/ <<<"$places"; then exit 1; fi
done
exits_with 2 gpu-check/gpu-check --only sped

# The GPU half of the script, with the simulator's programs and small models in the real ones' place.
if [ -x "$1/launch-sim" ]; then
  mkdir simulated
  cat >simulated/launch <<SCRIPT
#!/bin/bash
echo "launch \$*" >&2
case \$1\$2 in
  benchallreduce) set -- "\$@" -e 64K -n 1 -w 0 ;;
  bench--model) set -- bench \$(grep -oE -- '--(gpus|replicas-per-gpu) [0-9,]+' <<<"\$*") --steps 1 --batch-size 12 --precision fp32 ;;
  verify*) set -- "\$@" --steps 2 --batch-size 16 --micro-batch 4 --precision fp32 ;;
  doctor*) grep -q '^-> passed   the speed of GPT-2' "$work/good.txt" || exit 1 ;;
esac
exec "$1/launch-sim" "\$@"
SCRIPT
  printf '#!/bin/sh\nexec "%s/simulated_tests" "$@" --gtest_list_tests\n' "$1" >simulated/device_tests
  chmod +x simulated/*
  export LOCKSTEP_BIN=$work/simulated LOCKSTEP_PEER_PYTHON=false
  LOCKSTEP_SIM_GPUS=2 "$scripts/gpu-check" good.txt # whose doctor finds the earlier verdicts in it
  grep -q '^launch bench --model resnet50 --image-size 224 --gpus 0,1$' good.txt
  grep -q '^passed   the same weights on 1, 2 and 3 replicas of BERT-base' good.txt
  grep -q 'known weights: mlp, cnn, resnet, gpt2, llama, bert' good.txt
  grep -q 'ncclAllReduce' good.txt
  grep -q '^Invariance\.' good.txt
  grep -q '^skipped  the Python package' good.txt
  LOCKSTEP_SIM_GPUS=1 "$scripts/gpu-check" --only nccl one.txt
  grep -q '^Nccl\.' one.txt
  [ "$(grep -c '^passed' one.txt)" = 2 ] # with `devices`
  LOCKSTEP_SIM_GPUS=2 LOCKSTEP_SIM_FAULTS=dead-link:card=0,peer=1 exits_with 1 "$scripts/gpu-check" --only doctor,bits bad.txt
  grep -q '^FAILED   doctor' bad.txt
  grep -q '^passed   the same weights' bad.txt
fi

# A machine whose only NVIDIA libraries are pip's. Without the loader's cache, it cannot find the toolkit's.
isolated() {
  # shellcheck disable=SC2016
  env -u LD_LIBRARY_PATH CUDA_HOME="$work/none" CUDA_VISIBLE_DEVICES="" PYTHONPATH="$work/site" LOCKSTEP_PEER_PYTHON=python3 \
    unshare -rm sh -c 'mount --bind /dev/null /etc/ld.so.cache && exec "$@"' sh "$@"
}
if ! command -v python3 || [ ${#nvidia[@]} = 0 ] ||
  [ "$(isolated ldd gpu-check/bin/device_tests | grep -cE 'lib(cublas|cudnn|nccl).* not found')" != ${#nvidia[@]} ]; then
  echo "Skipped: the wheels' layout needs Python, and NVIDIA libraries that a mount namespace can hide."
  exit 77
fi
declare -A wheel_of=([libcublasLt]=cu13 [libcudnn]=cudnn [libnccl]=nccl)
for library in "${nvidia[@]}"; do
  name=${library##*/}
  exits_with 1 isolated gpu-check/gpu-check
  grep -q "^FAILED   cannot find .*$name" gpu-check-report.txt
  folder=site/nvidia/${wheel_of[${name%%.*}]}/lib
  mkdir -p "$folder"
  ln -s "${library%%.so*}"*.so.* "$folder"
done
for own_libc in "" yes; do
  LOCKSTEP_OWN_LIBC=$own_libc exits_with 77 isolated gpu-check/gpu-check
  grep -q '^passed   devices' gpu-check-report.txt
  grep -q 'PASSED' gpu-check-report.txt
done
