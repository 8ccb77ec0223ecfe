"""Where packages come from: the user's settings, index pages, and the downloader."""
