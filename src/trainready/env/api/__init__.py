"""The operations on environments that the command line and studio call.

Each takes plain values, a `Reporter` and, where it needs permission, a `confirm` callback. None prints.
Installing also involves llama.cpp and bundles, and so is in `trainready.install`.
"""
