# Packs gpu-check and its programs for a machine that has only NVIDIA's libraries.
# shellcheck shell=bash

# copy_python_package CHECKOUT BIN FOLDER: with its tests, so that it runs there without being installed.
copy_python_package() {
  mkdir -p "$3"
  tar -C "$1" --exclude __pycache__ -c pyproject.toml python/{lockstep,tests,examples} | tar -C "$3" -x
  strip -o "$3/python/lockstep/liblockstep_tree.so" "$2/liblockstep_tree.so"
}

# pack CHECKOUT BIN ARCHIVE
pack() {
  local checkout=$1 bin=$2 archive=$3 program
  stage=$(mktemp -d)
  trap 'rm -rf "$stage"' EXIT
  local top=$stage/gpu-check
  mkdir -p "$top/bin" "$top/lib" "$top/libc"
  cp "$checkout/scripts/gpu-check" "$checkout"/benchmarks/{versus_ddp,workloads,peer_rank,peer_models}.py "$top/"
  cp -r "$checkout/tests/data" "$checkout/benchmarks/models" "$top/"
  copy_python_package "$checkout" "$bin" "$top"
  for program in launch device_tests; do
    strip -o "$top/bin/$program" "$bin/$program"
    ldd "$bin/$program" | awk '$2 == "=>" {print $3} $1 ~ /^\// {print $1}' | while read -r library; do
      case ${library##*/} in
        libcublas* | libcudart* | libcudnn* | libnccl* | libnv*) ;;
        ld-* | libc.so* | libm.so* | libdl.so* | libpthread.so* | librt.so*) cp -L "$library" "$top/libc/" ;;
        *) cp -L "$library" "$top/lib/" ;;
      esac
    done
  done
  # A conda-forge build names its environment, which would come before the archive's own libraries.
  for program in "$top"/bin/* "$top"/lib/liblockstep*; do
    printf 'file(RPATH_REMOVE FILE [[%s]])\n' "$program"
  done >"$stage/no-rpath.cmake"
  quietly cmake -P "$stage/no-rpath.cmake"
  getconf GNU_LIBC_VERSION >"$top/libc/version"
  local level size
  for level in 1 6; do # conda-forge's larger libraries need the slower one
    XZ_OPT="-$level -T0" tar -C "$stage" -cJf "$archive" gpu-check
    size=$(stat -c %s "$archive")
    if [ "$size" -lt $((50 << 20)) ]; then
      say "wrote $archive ($((size >> 20)) MiB)"
      return
    fi
  done
  die "$archive is over 50 MiB"
}
