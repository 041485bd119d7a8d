"""Nested derivatives in one call: pullbacks, Jacobians, Hessians, penalties and PDEs' terms."""
