"""The table from torch's spellings to our ops, and the scopes that apply it."""
