#!/usr/bin/env bash
# On x86-64 Debian with qemu-user: runs Python for AArch64 with this package, as in `tools/aarch64.sh -m opwright ops`.
set -euo pipefail
project=$(realpath "$(dirname "$0")/..")
root=${AARCH64_ROOT:-$project/build/aarch64}
if [ ! -d "$root/site" ]; then
  mkdir -p "$root/lists/partial" "$root/debs"
  apt=(apt-get -qq -oAPT::Architecture=arm64 -oAPT::Architectures=arm64 "-oDir::State::Lists=$root/lists")
  "${apt[@]}" update
  (cd "$root/debs" && "${apt[@]}" download {python3.11,libpython3.11}-minimal libpython3.11-stdlib libc6 libstdc++6 \
    libgcc-s1 zlib1g libexpat1 libffi8 libssl3 libbz2-1.0 liblzma5)
  for package in "$root"/debs/*.deb; do dpkg -x "$package" "$root"; done
  python3 -m pip install --quiet --target "$root/site" --python-version 3.11 --only-binary :all: \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 numpy llvmlite ml_dtypes platformdirs rich
fi
PYTHONPATH=$project/src:$root/site exec qemu-aarch64 -L "$root" "$root/usr/bin/python3.11" "$@"
