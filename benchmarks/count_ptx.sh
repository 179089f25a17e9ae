#!/usr/bin/env bash
# What can be counted of the hot CUDA kernels without a GPU: for each, over all its instances for sm_90, the
# instructions of its PTX by kind, and the most registers and spilled bytes that ptxas gives an instance.
set -euo pipefail
root=$(dirname "$(readlink -f "$0")")/..
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

echo '| Kernel | 16-byte accesses | Narrower | mma | Registers | Spills |'
echo '|---|---|---|---|---|---|'
for source in attention_tensor_cores product cross_entropy normalize rotate elementwise map_and_sum dropout column_sums fold updates reductions; do
  nvcc -std=c++20 -O3 --fmad=false -arch=sm_90 -I"$root" -I"$root/include" -ptx "$root/runtime/cuda/$source.cu" -o "$work/code.ptx"
  ptxas -arch=sm_90 -v "$work/code.ptx" -o "$work/code.cubin" 2>"$work/report"
  cat "$work/code.ptx" "$work/report" | c++filt | awk '
    /\.entry |Compiling entry function/ {
      name = $0
      sub(/.*(\.entry |entry function .)(void )?lockstep::detail::cuda::(\(anonymous namespace\)::)?/, "", name)
      sub(/[<(].*/, "", name)
      wide[name] += 0
    }
    /(ld|st)\.global/ { if (/\.v4\.[bfus]32|\.v2\.[bfus]64/) wide[name]++; else narrow[name]++ }
    /cp\.async\.c[ag]/ { wide[name]++ }
    /mma\.sync/ { mma[name]++ }
    /bytes spill stores/ && $5 > spills[name] { spills[name] = $5 }
    /Used [0-9]+ registers/ && $5 > registers[name] { registers[name] = $5 }
    END {
      for (name in wide)
        printf "| `%s` | %d | %d | %d | %d | %d |\n", name, wide[name], narrow[name], mma[name], registers[name], spills[name]
    }' | sort
done
