"""Builds, verifies and stores environments. Each is a series of numbered generations, one of them active."""
