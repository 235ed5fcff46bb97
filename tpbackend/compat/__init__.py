"""Every private PyTorch name that tpbackend uses, and every difference between the PyTorch versions that it supports."""
