"""The fused norm's arithmetic in torch's own operators, for the calls that its kernels cannot take."""

import torch


def unfused_rms_norm(
    sums: torch.Tensor,
    residual: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    new_residual: torch.Tensor,
    out: torch.Tensor,
    scales: torch.Tensor | None,
) -> None:
    with torch.no_grad():
        total = sums + residual.view_as(sums)
        wide = torch.promote_types(sums.dtype, torch.float32)
        normed = torch.nn.functional.rms_norm(total.to(wide), total.shape[-1:], weight.view(-1).to(wide), eps)
        if scales is not None:
            largest = torch.finfo(out.dtype).max
            scale = (normed.abs().amax(-1, keepdim=True) / largest).clamp_min(torch.finfo(torch.float32).tiny)
            scales.view_as(scale).copy_(scale)
            normed = (normed / scale).clamp(-largest, largest)
        new_residual.view_as(sums).copy_(total)
        out.view_as(sums).copy_(normed)
