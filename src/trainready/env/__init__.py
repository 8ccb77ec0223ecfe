"""Environments: numbered generations, each built at its final path and then pointed to."""
