"""The norms and softmax."""
