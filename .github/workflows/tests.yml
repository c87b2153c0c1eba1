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
    timeout-minutes: 90
    steps:
      - name: Keep line ends as they are committed
        run: git config --global core.autocrlf false
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install the Chromium of the pinned Playwright
        run: >-
          python -m pip install -c tests/pins.txt playwright &&
          python -m playwright install --with-deps chromium
      - name: Install Poppler
        if: runner.os == 'Linux'
        run: sudo apt-get update && sudo apt-get install -y poppler-utils
      - name: Install Poppler, and the OpenMP runtime that LightGBM and XGBoost load
        if: runner.os == 'macOS'
        run: |
          brew install poppler libomp
          echo OMP_NUM_THREADS=1 >> "$GITHUB_ENV"
      - name: Install Poppler from conda-forge
        if: runner.os == 'Windows'
        shell: pwsh
        run: |
          Add-Content $env:GITHUB_PATH "$env:RUNNER_TEMP\poppler\Library\bin"
          & "$env:CONDA\Scripts\conda.exe" create -y -p "$env:RUNNER_TEMP\poppler" --override-channels -c conda-forge poppler
      # In each system's own shell: on Windows, Git's bash puts another pdftotext first on the path.
      - name: Check that the test of printing will not skip
        run: pdftotext -v
      - name: Run the README's test command
        run: python -m venv .venv && .venv/${{ matrix.bin }}/pip install tox && .venv/${{ matrix.bin }}/tox
