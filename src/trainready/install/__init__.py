"""Plans, installs and uninstalls everything together: the environment, its profiles and llama.cpp."""
