"""Functions that change a graph in place, and leave what it computes as it is."""
