"""How a declaration becomes an op. docs/architecture.md works one through."""
