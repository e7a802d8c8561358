#!/usr/bin/env bash
# The flex backend's NEON kernels, cross-built and run under qemu-user. `make test-neon` calls this.
set -euo pipefail
cd "$(dirname "$0")/../.."
root="$TYNX_CACHE/aarch64"
target=aarch64-unknown-linux-gnu

if [ ! -e "$root/done" ]; then
    apt-get install -qq -y gcc-aarch64-linux-gnu qemu-user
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

rustup target add $target
CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc .venv/bin/maturin build \
    --release --locked --target $target -m tynx-backend-flex/Cargo.toml --out "$root/wheels" \
    --compatibility linux
.venv/bin/pip wheel --quiet --no-deps --no-build-isolation --wheel-dir "$root/wheels" ./tynx-core
.venv/bin/pip install --quiet --upgrade --target "$root/site" --only-binary :all: \
    --python-version "$version" --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
    --platform linux_aarch64 "$root"/wheels/*.whl

export PYTHONPATH="$root/site:tests" TYNX_FLEX_ISA=neon TYNX_NUM_THREADS=3
"${python[@]}" -m support.flex_cases
"${python[@]}" -c "
import tynx.testing
report = tynx.testing.check_backend('flex')
print(report)
raise SystemExit(bool(report.failures))"
