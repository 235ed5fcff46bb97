"""The kernels of an expert layer that involve no peer, each beside the same steps in plain PyTorch."""
