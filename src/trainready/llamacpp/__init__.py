"""Gets a build of llama.cpp for this machine, verifies it, and runs its server."""
