"""Interpolation, padding and adaptive means: a sparse linear map along each axis."""
