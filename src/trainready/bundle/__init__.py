"""Offline installs: creates and reads bundles, which carry an environment's files to another machine."""
