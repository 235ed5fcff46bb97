"""Speed beside PyTorch's async-TP. Run `python -m benchmarks --help`; docs/performance.md gives the method."""
