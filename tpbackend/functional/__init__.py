"""The fused operators as differentiable functions, which need no compiler."""
