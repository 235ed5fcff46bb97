"""Speed beside PyTorch's async-TP. Run `tpbackend bench --help`; docs/performance.md gives the method.

This folder installs as `tpbackend.benchmarks`, and runs as `benchmarks` too in a checkout, so its own imports are
relative. `llama_plan.py` is a link to the example.
"""
