"""The modes of PyTorch under which a loop has to stay with PyTorch."""

import torch


def why_not_now() -> str | None:
    """The mode of PyTorch that is on, and that a kernel would not honour, if there is one."""
    if torch.is_autocast_enabled("cpu"):
        return "it runs under autocast, and kernels compute in float32 or float64. Turn that off"
    if torch._C._autograd._top_saved_tensors_default_hooks(True):  # nothing public tells
        return "it runs under checkpoint, or other hooks on saved tensors. Call it outside them"
    is_transformed = torch._C._are_functorch_transforms_active()
    if is_transformed or torch.autograd.forward_ad._current_level >= 0:
        return "it runs under torch.func, or with forward-mode derivatives. Use backward()"
    is_seen = torch._C._len_torch_dispatch_stack() or torch._C._is_torch_function_mode_enabled()
    if is_seen or torch.jit.is_tracing():
        return "a tracer or a mode of PyTorch is to see each op. Call it outside that"
    return None
