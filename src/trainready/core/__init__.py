"""What every other package uses: errors, paths, storage, child processes and progress."""
