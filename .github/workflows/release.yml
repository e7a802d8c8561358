name: Release wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

env:
  TYNX_RELEASE: "1"

jobs:
  pure:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Build the Python wheels and every source distribution
        run: |
          python -m pip install -r requirements/build.txt
          for package in . tynx-core tynx-onnx tynx-rl; do
            python -m build --outdir dist "$package"
          done
          for package in tynx-backend-flex tynx-backend-wgpu; do
            maturin sdist -m "$package/Cargo.toml" --out dist
          done
      - uses: actions/upload-artifact@v4
        with:
          name: pure
          path: dist

  native:
    needs: pure
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-24.04, target: x86_64-unknown-linux-gnu }
          - { runner: ubuntu-24.04-arm, target: aarch64-unknown-linux-gnu }
          - { runner: macos-15, target: aarch64-apple-darwin }
          - { runner: macos-15-intel, target: x86_64-apple-darwin }
          - { runner: windows-2025, target: x86_64-pc-windows-msvc }
    runs-on: ${{ matrix.runner }}
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Build the CPU wheel
        uses: PyO3/maturin-action@v1
        with:
          target: ${{ matrix.target }}
          manylinux: "2_28"
          args: --release --locked -m tynx-backend-flex/Cargo.toml --out dist
      - name: Build the GPU wheel
        uses: PyO3/maturin-action@v1
        with:
          target: ${{ matrix.target }}
          manylinux: "2_28"
          args: --release --locked -m tynx-backend-wgpu/Cargo.toml --out dist
      - uses: actions/download-artifact@v5
        with:
          name: pure
          path: pure
      - name: Install the wheels
        run: python -m pip install pure/tynx_core-*.whl pure/tynx_onnx-*.whl dist/*.whl
      - name: Install lavapipe, in place of a GPU
        if: runner.os == 'Linux'
        run: sudo apt-get update && sudo apt-get install -y libvulkan1 mesa-vulkan-drivers
      - name: Run the CPU wheel
        run: |
          python -m tynx info
          python tests/install/kit_job.py flex
          python tests/install/wheel_job.py flex
      - name: Run the GPU wheel
        env:
          TYNX_WGPU_ALLOW_SOFTWARE: "1"
        run: python tests/install/wheel_job.py wgpu
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.target }}
          path: dist
