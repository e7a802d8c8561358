#!/usr/bin/env bash
# The CPU backend's Windows wheel, built with MinGW and run under Wine. `make test-windows` calls this.
set -euo pipefail
cd "$(dirname "$0")/../.."
root="$TYNX_CACHE/windows"
target=x86_64-pc-windows-gnu
# NumPy needs functions that Wine's C runtime lacks, so Microsoft's, beside Python, goes first.
export WINEPREFIX="$root/wine" WINEDEBUG=-all WINEDLLOVERRIDES="ucrtbase=n,b"

if [ ! -e "$root/done" ]; then
    apt-get install -qq -y --no-install-recommends wine wine64 gcc-mingw-w64-x86-64-win32
    CONDA_OVERRIDE_WIN=10 micromamba create --yes --quiet --prefix "$root/python" --platform win-64 \
        --channel conda-forge python=3.11
    x86_64-w64-mingw32-gcc -shared -o "$root/python/bcryptprimitives.dll" tests/install/process_prng.c
    wine winecfg -v win10
    touch "$root/done"
fi

rm -rf "$root/wheels" "$root/site"
rustup target add $target
maturin build --release --locked --target $target -m tynx-backend-flex/Cargo.toml --out "$root/wheels"
pip wheel --quiet --no-deps --no-build-isolation --wheel-dir "$root/wheels" ./tynx-core ./tynx-onnx
pip install --quiet --target "$root/site" --only-binary :all: --python-version 3.11 \
    --platform win_amd64 "$root"/wheels/*.whl

export PYTHONPATH="Z:$root/site;tests" TYNX_NUM_THREADS=3
# Under Wine, Python cannot start with a file for a standard stream.
windows_python() { true | wine "$root/python/python.exe" "$@" 2>&1 | cat; }
windows_python -m support.flex_cases
for job in kit_job wheel_job; do
    windows_python "tests/install/$job.py" flex
done
