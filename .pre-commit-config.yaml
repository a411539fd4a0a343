# The hooks use the tools of the active environment, so their versions are those of pyproject.toml.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: unsupported
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: unsupported
        types: [python]
      - id: mypy
        name: mypy
        entry: mypy
        language: unsupported
        files: ^formulareg/
        pass_filenames: false
      - id: import-layers
        name: import layers
        entry: lint-imports
        language: unsupported
        files: ^formulareg/
        pass_filenames: false
