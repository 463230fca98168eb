"""Tiled matrix products, which matmul, convolution and attention share."""
