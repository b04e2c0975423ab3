"""Training and generation in PyTorch, under each of the blocks that send its calls to us."""

import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch.nn import functional

import roundonce.torch
from roundonce._cli.compile.sized import LONG_SEQUENCE
from roundonce._cli.compile.transformer import WORDS, Transformer
from roundonce.errors import UnsupportedError

BLOCKS: dict[str, Callable[[], AbstractContextManager[None]]] = {
    "patch": partial(roundonce.torch.patch, float32=True, matmul=True),
    "reproducible": roundonce.torch.reproducible,
}
_BATCH, _TOKENS, _NEW_TOKENS = 4, 24, 3


def problem() -> str | None:
    """Say why the blocks do not open with this PyTorch, if so."""
    try:
        with BLOCKS["patch"]():
            return None
    except UnsupportedError as error:
        return str(error)


def _train(model: Transformer, autocast: AbstractContextManager[object]) -> None:
    adam = torch.optim.AdamW(model.parameters())
    momentum = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=0.01)
    for optimizer in (momentum, momentum, adam, torch.optim.AdamW(model.parameters(), fused=True)):
        ids = torch.randint(WORDS, (_BATCH, _TOKENS))
        with autocast:
            logits, labels = model(ids, []).flatten(0, 1), ids.masked_fill(torch.rand(ids.shape) < 0.3, -100)
            loss = functional.cross_entropy(logits, labels.flatten())
            loss = loss + functional.nll_loss(logits.float().log_softmax(-1), ids.flatten())
        optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


@torch.no_grad()
def _generate(model: Transformer) -> None:
    ids = torch.randint(WORDS, (1, _TOKENS))
    past: list[torch.Tensor] = []
    for _ in range(_NEW_TOKENS):
        likeliest, words = (model(ids, past)[:, -1].float() / 0.8).topk(10)
        chances = likeliest.softmax(-1)
        is_unlikely = chances.cumsum(-1) - chances > 0.9
        ids = words.gather(-1, torch.multinomial(chances.masked_fill(is_unlikely, 0), 1))


def _attend(dtype: torch.dtype) -> None:
    """A model has one kind of mask, and each kind is a formula of its own, with dropout and without."""
    for length, dropout in itertools.product((_TOKENS, LONG_SEQUENCE), (0.0, 0.1)):
        x, seen = torch.randn(1, 1, length, 4, dtype=dtype, requires_grad=True), torch.ones(length, length)
        for mask, is_causal in [(None, False), (None, True), (seen.bool(), False), (seen.to(dtype), False)]:
            result = functional.scaled_dot_product_attention(x, x, x, mask, dropout, is_causal)
            torch.autograd.grad(result.sum(), x)


def rehearse(block: str, type_name: str) -> None:
    dtype = getattr(torch, type_name)
    # A 16-bit type is that of the weights, or only that of the products.
    with BLOCKS[block]():
        for weights in dict.fromkeys([dtype, torch.float32]):
            torch.manual_seed(0)
            model, autocast = (
                Transformer().to(weights),
                torch.autocast("cpu", dtype, enabled=weights != dtype),
            )
            with autocast:
                _generate(model.eval())
            _train(model.train(), autocast)
        _attend(dtype)
