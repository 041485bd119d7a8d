"""What every layer shares: argument checks, dtypes, layouts, windows and torch's private names."""
