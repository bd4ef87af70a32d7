"""The Debian package under a real systemd, and the static binary by itself."""
