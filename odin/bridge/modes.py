"""The modes of PyTorch under which a loop has to stay with PyTorch."""

import torch


def why_not_now() -> str | None:
    """The mode of PyTorch that is on, and that a kernel would not honour, if there is one."""
    if torch.is_autocast_enabled("cpu"):
        return "it runs under autocast, and kernels compute in float32 or float64. Turn that off"
    # A checkpoint runs the code twice, and needs the same ops and noise. Nothing public tells.
    is_in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    is_in_backward = torch._C._current_graph_task_id() >= 0
    if (
        torch._C._autograd._top_saved_tensors_default_hooks(True)
        or is_in_function
        or is_in_backward
    ):
        return "it runs under checkpoint, or inside autograd in another way. Call it outside that"
    is_transformed = torch._C._are_functorch_transforms_active()
    if is_transformed or torch.autograd.forward_ad._current_level >= 0:
        return "it runs under torch.func, or with forward-mode derivatives. Use backward()"
    is_seen = torch._C._len_torch_dispatch_stack() or torch._C._is_torch_function_mode_enabled()
    if is_seen or torch.jit.is_tracing():
        return "a tracer or a mode of PyTorch is to see each op. Call it outside that"
    return None
