"""The check of `qshield plan`."""
