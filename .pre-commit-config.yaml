# `pre-commit install` runs these before each commit. They use the tools that `.ci/run lint` installs,
# so they cannot disagree with CI about a version.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: shellcheck
        name: shellcheck
        entry: shellcheck
        language: system
        types: [shell]
      - id: prettier
        name: prettier, for studio's page
        entry: node_modules/.bin/prettier --write --ignore-unknown
        language: system
        files: ^src/trainready/studio/page/
