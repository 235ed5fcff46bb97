"""cuBLAS's float8 matmul."""

import torch

# The public `torch.nn.functional.scaled_mm` cannot write into a given tensor.
scaled_mm = torch._scaled_mm
