"""The ops, a family to a folder: their declarations, and their kernels composed of torch's."""
