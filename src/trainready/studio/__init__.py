"""The web UI. Only `packages`, `allowed_folders` and `tunnel` import without the `studio` extra."""
