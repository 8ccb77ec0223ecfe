name: Tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

env:
  PORT: "8765" # of the loopback server that stands in for a release

jobs:
  # The steps of .ci/run, side by side. Wine is left out, since the jobs below run on Windows itself.
  linux:
    strategy:
      fail-fast: false
      matrix:
        check:
          - lint
          - types
          - compile
          - emulate
          - tests tests/runtime tests/kernels tests/export
          - tests tests/end_to_end tests/bundle tests/verify
          - >-
            tests --ignore=tests/runtime --ignore=tests/kernels --ignore=tests/export
            --ignore=tests/end_to_end --ignore=tests/bundle --ignore=tests/verify
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/prepare
        with:
          cache-name: linux-${{ strategy.job-index }}
      - run: xargs .ci/run <<<"$CHECK"
        env:
          CHECK: ${{ matrix.check }}

  # Only the tests of pure code: the others need Linux's wheels, shells, /sys and namespaces.
  portable:
    strategy:
      fail-fast: false
      matrix:
        os: [windows-2025, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 20
    env:
      PYTHONUTF8: "1"
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: python -m pip install --editable . pytest pytest-timeout hypothesis
      - run: python -m pytest tests/detect tests/resolve tests/test_manifests.py

  # The CPU is asked for by name, here and below: a hosted Mac shows a GPU that cannot compute.
  install-sh:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    defaults:
      run:
        shell: bash # named, it has pipefail
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: python -m pip install uv
      - run: python ci/release.py --base-url "http://127.0.0.1:$PORT" --output dist
      - id: pipe
        name: curl | sh
        run: |
          python -m http.server --bind 127.0.0.1 --directory dist "$PORT" &
          trap 'kill $!' EXIT
          curl -fs --retry 90 --retry-delay 1 --retry-connrefused "http://127.0.0.1:$PORT/SHA256SUMS"
          curl -fsSL "http://127.0.0.1:$PORT/install.sh" | sh -s -- --yes --backend cpu
      - run: ~/.local/bin/trainready verify

  install-ps1:
    strategy:
      fail-fast: false
      matrix:
        shell: [powershell, pwsh] # 5.1 and 7
    runs-on: windows-2025
    timeout-minutes: 30
    defaults:
      run:
        shell: ${{ matrix.shell }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: python -m pip install uv
      - run: python ci/release.py --base-url "http://127.0.0.1:$env:PORT" --output dist
      - id: pipe
        name: irm | iex
        env:
          TRAINREADY_YES: "1"
          TRAINREADY_BACKEND: cpu
        run: |
          $server = Start-Process python "-m http.server --bind 127.0.0.1 --directory dist $env:PORT" -PassThru -NoNewWindow
          try {
            foreach ($attempt in 1..30) { try { irm "http://127.0.0.1:$env:PORT/SHA256SUMS"; break } catch { Start-Sleep 1 } }
            irm "http://127.0.0.1:$env:PORT/install.ps1" | iex
          } finally { Stop-Process $server }
          exit $LASTEXITCODE
      - run: '& "$env:LOCALAPPDATA\trainready\bin\trainready.exe" verify'

  action:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, windows-2025, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./
        with:
          backend: cpu
      - run: python -c "import peft, torch; print(torch.__version__)"
      - run: trainready list
