"""The Python API. It runs in the user's process, beside torch, and no command imports it.

It is installed into each environment with the runtime. `env/runtime_wheel.py` lists the other packages of the
manager that go with it, which are all that it may import.
"""
