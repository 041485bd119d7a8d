"""Taylor mode. A jet is `(channels, *shape)`: a value and the derivatives that a plan lists."""
