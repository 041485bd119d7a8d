"""Elementwise activations, and the sums and copies that carry a bias's derivatives."""
