"""Matrix products outside autograd, on the fastest library that the device has.

PyTorch sends fp32 products on the CPU to MKL, which uses half the vector width on AMD processors. oneDNN, which
PyTorch also ships, uses all of it, at the same precision.
"""

import torch
from torch import Tensor

USE_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
SMALLEST_ONEDNN_PRODUCT = 1 << 21  # multiply-adds; below this its set-up costs more than it saves


def suits_onednn(x: Tensor, weight: Tensor) -> bool:
    return USE_ONEDNN and x.is_cpu and x.dtype == torch.float32 and x.numel() * len(weight) >= SMALLEST_ONEDNN_PRODUCT


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """x [..., K] times the transpose of weight [N, K]. Takes no gradient."""
    x, weight = x.detach(), weight.detach()
    if suits_onednn(x, weight) and (weight.is_contiguous() or weight.T.is_contiguous()):
        return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    return torch.nn.functional.linear(x, weight)
