name: trainready
description: Installs an LLM fine-tuning environment that suits the runner, verifies it, and puts it on PATH.

inputs:
  backend:
    description: auto, rocm, cuda, xpu, mps or cpu
    default: auto
  gpu:
    description: The GPUs to use, by number or architecture, such as 0,2 or gfx1100
    default: auto
  torch:
    description: A version, in quotes, such as "2.13" or "2.14.1+cu126"
    default: auto
  compile:
    description: Profiles to add, such as flash-attn or trl, with a comma between
    default: ""
  kernels:
    description: true to train on trainready's Triton kernels, false for PyTorch's own operations
    default: "true"
  packages:
    description: Your own requirements, one a line; they are added with torch pinned
    default: ""
  model:
    description: A Hub name or a folder to verify with, in place of the built-in tiny model
    default: ""

outputs:
  python:
    description: The environment's Python
    value: ${{ steps.posix.outputs.python || steps.windows.outputs.python }}
  evidence:
    description: A file with the record of this job's verification, passed or not
    value: ${{ steps.posix.outputs.evidence || steps.windows.outputs.evidence }}

# Every choice is passed, `auto` too: a home that is kept between jobs would remember the last job's.
runs:
  using: composite
  steps:
    - id: posix
      if: runner.os != 'Windows'
      shell: bash
      env:
        INPUT_BACKEND: ${{ inputs.backend || 'auto' }}
        INPUT_GPU: ${{ inputs.gpu || 'auto' }}
        INPUT_TORCH: ${{ inputs.torch || 'auto' }}
        INPUT_COMPILE: ${{ inputs.compile || 'auto' }}
        INPUT_KERNELS: ${{ inputs.kernels || 'true' }}
        INPUT_PACKAGES: ${{ inputs.packages }}
        INPUT_MODEL: ${{ inputs.model }}
      run: |
        case $INPUT_KERNELS in
          true) kernels=--kernels ;;
          false) kernels=--no-kernels ;;
          *) echo '::error::the input kernels must be true or false' && exit 2 ;;
        esac
        export TRAINREADY_HOME="${TRAINREADY_HOME:-$RUNNER_TEMP/trainready}"
        export TRAINREADY_BIN_DIR="${TRAINREADY_BIN_DIR:-$TRAINREADY_HOME/bin}"
        sh "$GITHUB_ACTION_PATH/install.sh" --yes --backend "$INPUT_BACKEND" --gpu "$INPUT_GPU" \
          --torch "$INPUT_TORCH" --with "auto,$INPUT_COMPILE" "$kernels"
        manager=$(sed -n 's/.*"manager": "\([^"]*\)".*/\1/p' "$TRAINREADY_HOME/manager.json")
        "$TRAINREADY_HOME/managers/$manager/bin/python" -I -X utf8 "$GITHUB_ACTION_PATH/.github/finish_action.py"

    - id: windows
      if: runner.os == 'Windows'
      shell: powershell # a self-hosted runner may have neither bash nor PowerShell 7
      env:
        INPUT_BACKEND: ${{ inputs.backend || 'auto' }}
        INPUT_GPU: ${{ inputs.gpu || 'auto' }}
        INPUT_TORCH: ${{ inputs.torch || 'auto' }}
        INPUT_COMPILE: ${{ inputs.compile || 'auto' }}
        INPUT_KERNELS: ${{ inputs.kernels || 'true' }}
        INPUT_PACKAGES: ${{ inputs.packages }}
        INPUT_MODEL: ${{ inputs.model }}
      run: |
        $kernels = @{ true = '--kernels'; false = '--no-kernels' }[$env:INPUT_KERNELS]
        if (-not $kernels) { '::error::the input kernels must be true or false'; exit 2 }
        if (-not $env:TRAINREADY_HOME) { $env:TRAINREADY_HOME = Join-Path $env:RUNNER_TEMP trainready }
        & "$env:GITHUB_ACTION_PATH/install.ps1" --yes --backend $env:INPUT_BACKEND --gpu $env:INPUT_GPU `
          --torch $env:INPUT_TORCH --with "auto,$env:INPUT_COMPILE" $kernels
        if ($LASTEXITCODE) { exit $LASTEXITCODE }
        $manager = (Get-Content -Raw -LiteralPath "$env:TRAINREADY_HOME/manager.json" | ConvertFrom-Json).manager
        & "$env:TRAINREADY_HOME/managers/$manager/Scripts/python.exe" -I -X utf8 "$env:GITHUB_ACTION_PATH/.github/finish_action.py"
        exit $LASTEXITCODE
