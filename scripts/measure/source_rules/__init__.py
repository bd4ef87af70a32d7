"""The check of what `qshield scan files` finds in source code."""
