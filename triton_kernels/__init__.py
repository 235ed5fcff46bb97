"""Device code and its launchers. Knows tensors and pointers, and nothing of FX or process groups."""

if __name__ != "tpbackend.triton_kernels":
    raise ImportError(
        "import this folder as 'tpbackend.triton_kernels': the bare name belongs to OpenAI's triton_kernels package"
    )
