"""Max, mean and Lp-norm pooling."""
