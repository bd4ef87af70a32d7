"""The Windows and macOS builds."""
