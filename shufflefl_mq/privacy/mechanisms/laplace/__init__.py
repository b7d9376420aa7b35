"""The Clip-Laplace mechanism: each value is clipped and sent as one noisy byte, with optional top-k sparsification."""
