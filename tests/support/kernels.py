import torch

from rerankq.models.local import attention


def documented_varlen_attn(query, key, value, cu_q, cu_k, max_q, max_k, *, scale, window_size, **options):
    """The CUDA kernel's documented arithmetic, after torch has checked the call on shapes alone."""
    on_meta = [tensor.to("meta") for tensor in (query, key, value, cu_q, cu_k)]
    torch.nn.attention.varlen.varlen_attn(
        *on_meta, max_q, max_k, scale=scale, window_size=window_size, **options
    )
    assert (cu_q.dtype, cu_k.dtype) == (torch.int32, torch.int32)
    assert (cu_q.diff().max(), cu_k.diff().max()) == (max_q, max_k)
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for states in (key, value))
    left, right = (torch.inf if reach == -1 else reach for reach in window_size)
    outputs = []
    for n in range(len(cu_q) - 1):
        q, k, v = query[cu_q[n] : cu_q[n + 1]], key[cu_k[n] : cu_k[n + 1]], value[cu_k[n] : cu_k[n + 1]]
        ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
        scores = torch.einsum("qhd,khd->hqk", q, k) * scale
        weights = scores.masked_fill((ahead > right) | (-ahead > left), -torch.inf).softmax(-1)
        outputs.append(torch.einsum("hqk,khd->qhd", weights, v))
    return torch.cat(outputs)


def use_documented_varlen_kernel(monkeypatch):
    """Send attention down the CUDA path, on a machine that has no GPU."""
    monkeypatch.setattr(attention, "has_varlen_kernel", lambda *_: True)
    monkeypatch.setattr(attention, "varlen_attn", documented_varlen_attn)
    monkeypatch.delattr(attention, "_segment_by_segment")
