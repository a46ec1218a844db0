"""Fused kernels for the IHT loop. Each restates only the loop and takes its basis as matrices."""
