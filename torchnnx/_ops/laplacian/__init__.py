"""The forward Laplacian. A jet is `(d + 2, *shape)`: a value, its derivatives by d coordinates,
and its Laplacian over the first `summed` of them."""
