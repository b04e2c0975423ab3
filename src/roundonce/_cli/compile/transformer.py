"""A tiny language model with a block in the manner of GPT-2 and BERT, and one in that of Llama."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

WORDS, WIDTH, HEADS = 96, 32, 2


def _split_heads(x: Tensor) -> tuple[Tensor, ...]:
    return x.view(*x.shape[:2], 3, HEADS, -1).permute(2, 0, 3, 1, 4).unbind()


def _merge_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def _spelt_out_gelu(x: Tensor) -> Tensor:
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def _spelt_out_rms_norm(x: Tensor) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def _rotated(x: Tensor, start: int) -> Tensor:
    half = x.shape[-1] // 2
    frequencies = 1.0 / 10000 ** (torch.arange(half, dtype=torch.float32) / half)
    angles = (torch.arange(start, start + x.shape[-2])[:, None].float() @ frequencies[None]).repeat(1, 2)
    turned = torch.cat([-x[..., half:], x[..., :half]], -1)
    return x * angles.cos().to(x.dtype) + turned * angles.sin().to(x.dtype)


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(WORDS, WIDTH, padding_idx=0)
        self.positions = nn.Embedding(WORDS, WIDTH)
        self.encoder = nn.TransformerEncoderLayer(
            WIDTH, HEADS, 2 * WIDTH, activation="gelu", batch_first=True
        )
        self.norm, self.rms_norm = nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.spelt_out, self.fused = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.gate = nn.Linear(WIDTH, WIDTH, bias=False)
        nn.init.trunc_normal_(self.gate.weight, std=0.02)

    def _classic_block(self, x: Tensor) -> Tensor:
        query, key, value = _split_heads(self.spelt_out(self.norm(x)))
        weights = (query @ key.mT / math.sqrt(query.shape[-1])).softmax(-1)
        x = x + _merge_heads(functional.dropout(weights, 0.1, self.training) @ value)
        return x + _spelt_out_gelu(x) + functional.gelu(x, approximate="tanh")

    def _rotary_block(self, x: Tensor, past: list[Tensor], start: int) -> Tensor:
        query, key, value = _split_heads(self.fused(_spelt_out_rms_norm(x)))
        query, key = _rotated(query, start), _rotated(key, start)
        if past:
            key, value = torch.cat([past[0], key], -2), torch.cat([past[1], value], -2)
        past[:] = key, value
        x = x + _merge_heads(functional.scaled_dot_product_attention(query, key, value, is_causal=not start))
        return x + functional.silu(self.gate(self.rms_norm(x))) * x

    def forward(self, ids: Tensor, past: list[Tensor]) -> Tensor:
        """`past` holds the keys and values of earlier tokens, and gains those of these."""
        start = past[0].shape[-2] if past else 0
        x = self.words(ids) + self.positions(torch.arange(start, start + ids.shape[1]))
        x = self._rotary_block(self._classic_block(self.encoder(x)), past, start)
        return functional.linear(x, self.words.weight)
