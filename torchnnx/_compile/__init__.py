"""`torchnnx.compile`: capturing a step, and replaying it."""
