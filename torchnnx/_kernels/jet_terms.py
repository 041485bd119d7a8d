"""How a jet's program is written down for the kernels, as in csrc/core/jet.h."""

import struct

DERIVATIVES = 6  # of an activation, that a program can read
ONE, FIRST_DERIVATIVE, FIRST_OPERAND = 0, 1, 1 + DERIVATIVES
TERM = struct.Struct("=d4i")  # the weight, the two rows, the target, and which factors absorb
LEFT, RIGHT, BOTH = 1, 2, 3
