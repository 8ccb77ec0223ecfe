name: GPU

# Started by hand only: a pull request's code must never reach a self-hosted machine.
on:
  workflow_dispatch:
    inputs:
      runner:
        description: A label of the self-hosted runner
        type: string
        required: true
      backend:
        description: The kind of GPU that it has
        type: choice
        options: [rocm, cuda, xpu, mps]
        required: true
      gpu:
        description: The GPUs to use, by number or architecture
        type: string
        default: auto
      model:
        description: A Hub name to verify with, or nothing for the built-in tiny model
        type: string

permissions:
  contents: read

jobs:
  verify:
    runs-on: [self-hosted, "${{ inputs.runner }}"]
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - id: trainready
        uses: ./
        with:
          backend: ${{ inputs.backend }}
          gpu: ${{ inputs.gpu }}
          model: ${{ inputs.model }}
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() && steps.trainready.outputs.evidence }}
        with:
          name: evidence
          path: ${{ steps.trainready.outputs.evidence }}
          if-no-files-found: error
      - uses: actions/upload-artifact@v7
        if: failure()
        with:
          name: log
          path: ${{ runner.temp }}/trainready/trainready.log

  # On the GPU the kernels run compiled, and the engine really offloads and replays CUDA graphs.
  tests:
    needs: verify
    runs-on: [self-hosted, "${{ inputs.runner }}"]
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./
        with:
          backend: ${{ inputs.backend }}
          gpu: ${{ inputs.gpu }}
      - name: Add the test tools, beside the environment's own torch
        run: python -m pip install --editable . --group dev
      - run: python -m pytest tests/kernels tests/runtime --ignore=tests/kernels/test_compile.py --ignore=tests/kernels/test_emulator.py
        env:
          TRAINREADY_TEST_DEVICE: ${{ inputs.backend }}
