#!/usr/bin/env bash
# The aarch64 wheel and its NEON kernels, under qemu-user. `make test-neon` calls this.
set -euo pipefail
cd "$(dirname "$0")/../.."
root="$TYNX_CACHE/aarch64"

command -v qemu-aarch64 >/dev/null || apt-get install -qq -y qemu-user
if [ ! -e "$root/done" ]; then
    mkdir -p "$root"/{lists,archives}/partial
    arm=(-qq -oAPT::Architecture=arm64 -oAPT::Architectures=arm64 -oDir::State::status=/dev/null
        -oDir::State::Lists="$root/lists" -oDir::Cache="$root" -oAPT::Sandbox::User=root)
    apt-get "${arm[@]}" update
    apt-get "${arm[@]}" install -y --download-only --no-install-recommends python3 libstdc++6
    for package in "$root"/archives/*.deb; do dpkg -x "$package" "$root"; done
    touch "$root/done"
fi
python=(qemu-aarch64 -L "$root" "$root/usr/bin/python3")
version=$("${python[@]}" -c "import sysconfig; print(sysconfig.get_python_version())")

rm -rf "$root/wheels" "$root/site"
tools/manylinux-wheel tynx-backend-flex aarch64 "$root/wheels"
pip wheel --quiet --no-deps --no-build-isolation --wheel-dir "$root/wheels" ./tynx-core ./tynx-onnx
pip install --quiet --target "$root/site" --only-binary :all: --python-version "$version" \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 "$root"/wheels/*.whl

export PYTHONPATH="$root/site:tests" TYNX_FLEX_ISA=neon TYNX_NUM_THREADS=3
"${python[@]}" -m support.flex_cases
# The second CPU, a Raspberry Pi 4's, has no dot product of bytes, and faults if one is used.
for cpu in neoverse-n1 cortex-a72; do
    for job in kit_job wheel_job; do
        QEMU_CPU=$cpu "${python[@]}" "tests/install/$job.py" flex
    done
done
