name: Prepare
description: Readies a hosted Ubuntu runner for .ci/run, and restores what earlier runs downloaded or compiled.

inputs:
  cache-name:
    description: A name for this job's cache
    required: true

runs:
  using: composite
  steps:
    - name: Let bubblewrap make namespaces
      shell: bash
      run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
    - name: Get micromamba
      shell: bash
      run: |
        "$CONDA/bin/conda" create -q -y -p "$RUNNER_TEMP/micromamba" --override-channels -c conda-forge micromamba
        sudo ln -s "$RUNNER_TEMP/micromamba/bin/micromamba" /usr/local/bin/micromamba
    # The environment itself is always installed anew. Triton and mypy notice changed sources by themselves.
    - uses: actions/cache@v4
      with:
        path: |
          ~/.cache/huggingface
          ~/.cache/uv
          ~/.npm
          ~/.triton
          .mypy_cache
          .test/actionlint
          .test/llama-server
        key: ${{ inputs.cache-name }}-${{ hashFiles('.ci/run', 'pyproject.toml', 'manifests/*', 'kernels/**/*.py') }}
        restore-keys: ${{ inputs.cache-name }}-
