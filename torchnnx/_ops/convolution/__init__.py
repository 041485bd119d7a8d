"""Convolution and the dense layer, which is a convolution whose window has no axes."""
