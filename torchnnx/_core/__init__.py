"""How a declaration becomes an op. docs/maintaining/architecture.md works one through."""
