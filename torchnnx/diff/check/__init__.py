"""`check`, which compares a function's derivatives with finite differences."""
