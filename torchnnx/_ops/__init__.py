"""The ops, a family to a folder: its public functions and its declarations."""
