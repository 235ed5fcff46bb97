"""Every private PyTorch name that tpbackend uses, and every difference between the versions that it supports."""
