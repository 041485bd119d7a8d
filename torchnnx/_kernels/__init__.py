"""Picks the kernels for a device. The only importer of the binaries."""
