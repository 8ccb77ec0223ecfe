"""What every other package of the runtime uses. The manager imports the modules that need no torch."""
