"""llama.cpp on this machine: getting a build, proving it, and running its server."""
