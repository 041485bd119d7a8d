"""From a lowered graph to lists of bound kernel calls, which C++ runs."""
