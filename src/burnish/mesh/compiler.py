"""What XLA is told about every program of ours. None of it bears on a CPU or a TPU."""

import os
from typing import Any

_ON_A_GPU = {
    # A resumed run must equal an unbroken one. Atomic additions and kernels chosen by timing both change the rounding.
    "xla_gpu_deterministic_ops": True,
    "xla_gpu_autotune_level": 0,
    # Triton's products need that timing to choose their tiles, and its kernels take most of the time of a compilation.
    "xla_gpu_enable_triton_gemm": False,
    "xla_disable_hlo_passes": "triton-softmax-rewriter",
}

OPTIONS: dict[str, Any] = {
    name: value for name, value in _ON_A_GPU.items() if name not in os.environ.get("XLA_FLAGS", "")
}
"""For the outermost `jit`. What the user has set stands."""
