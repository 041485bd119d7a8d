"""The Python state that a function reads: how it is found, guarded and restored."""
