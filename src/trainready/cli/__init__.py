"""The command line: it parses arguments, calls the operations in the other packages, and prints results."""

from trainready.cli.main import guarded, main

__all__ = ["guarded", "main"]
