name: Nightly

on:
  schedule:
    - cron: "23 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  resolve:
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: python -m pip install --editable .
      - name: Lock every row against the live indexes
        run: trainready matrix --check --format junit >matrix.xml
      - name: Fail if an index did not answer
        run: if grep "not checked" matrix.xml; then exit 1; fi
      - name: Show the table of filed evidence
        if: ${{ !cancelled() }}
        run: trainready matrix --offline --format markdown >>"$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: matrix-junit
          path: matrix.xml

  manifests:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: python -m pip install --editable .
      - name: Read the vendors' listings
        run: python ci/update_manifests.py >manifests.diff
      - name: Show the proposal
        if: ${{ !cancelled() }}
        run: | # indented, so that no vendor's text is read as Markdown
          { printf '## Proposed change to manifests/\n\n' && sed 's/^/    /' manifests.diff; } >>"$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: manifests-diff
          path: manifests.diff

  # The whole suite on the newest releases. Once it passes, the `manifests` job's diff can be applied.
  newest-libraries:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - uses: ./.github/actions/prepare
        with:
          cache-name: newest-libraries
      - run: python -m pip install --editable .
      - name: Pin the newest releases
        run: python ci/update_manifests.py --only libraries --write
      - run: .ci/run
        env:
          SKIP_WINE: "1" # it is set up for Debian 12's Wine
