"""The gateway's memory, under clients that stall and under large settings."""
