name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tox:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, bin: bin }
          - { os: macos-latest, bin: bin }
          - { os: windows-latest, bin: Scripts }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    steps:
      - name: Keep line ends as they are committed
        run: git config --global core.autocrlf false
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install the OpenMP runtime that LightGBM and XGBoost load
        if: runner.os == 'macOS'
        run: |
          brew install libomp
          echo OMP_NUM_THREADS=1 >> "$GITHUB_ENV"
      - name: Run the README's test command
        run: python3 -m venv .venv && .venv/${{ matrix.bin }}/pip install tox && .venv/${{ matrix.bin }}/tox
