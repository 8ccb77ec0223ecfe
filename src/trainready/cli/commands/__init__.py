"""One module for each command, named after it. Each defines `command`, whose docstring extends its help."""
