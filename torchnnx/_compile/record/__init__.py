"""Records the ops of a trial as a functional graph."""
