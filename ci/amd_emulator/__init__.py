"""Executes the AMDGCN assembly that Triton emits, on CPU tensors, with NumPy.

    assembly     parses the text into instructions
    state        the registers of running waves; `storage` is the memory that they reach
    registry     finds the function that executes an instruction
    scalar, vector, memory, matrix, cross_lane
                 those functions; `arithmetic` has the formulas that they share
    launch       runs a grid of workgroups
    gpu, plugin  send Triton's launches here, during a run of pytest

docs/dev/amd-emulator.md says what is modelled, and how to add an instruction.
"""
