"""Train a small language model from a seed, and print a fingerprint that is the same on any machine.

python examples/same_bits.py [gpt2|llama|bert] [--stock] [--device cuda]

It needs `pip install transformers==5.27.1`, since another release may define the models differently, and
downloads nothing. With --stock it runs plain PyTorch, whose bits depend on the processor.
"""

import argparse
import contextlib
import os
from unittest import mock

import torch
import transformers

import roundonce.torch

STEPS, BATCH, TOKENS, WORDS, WIDTH = 50, 4, 24, 96, 32
TEXT = (
    "Floating-point addition is not associative, so the order of a sum changes its last bits. "
    "Another processor or thread count picks another order, and training then drifts apart. "
    "An exact sum has no order to pick. "
)
_SIZES = {
    "vocab_size": WORDS,
    "hidden_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": TOKENS,
    "bos_token_id": None,
    "eos_token_id": None,
}
MODELS = {
    "gpt2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**_SIZES)),
    "llama": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**_SIZES, intermediate_size=80, num_key_value_heads=2, attention_dropout=0.1)
    ),
    "bert": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**_SIZES, intermediate_size=80)),
}


def start(name, dtype=torch.bfloat16, device="cpu"):
    torch.manual_seed(0)
    model = MODELS[name]().to(device, dtype).train()
    return model, torch.optim.AdamW(model.parameters(), lr=0.01)


def draw_batch(is_masked):
    """Cut passages from the text at random. For BERT, hide some characters, and ask only for those."""
    characters = torch.tensor([ord(each) - 31 for each in TEXT])
    ids = characters[torch.randint(len(TEXT) - TOKENS, (BATCH, 1)) + torch.arange(TOKENS)]
    if not is_masked:
        return {"input_ids": ids, "labels": ids}
    hidden = torch.rand(ids.shape) < 0.3
    return {"input_ids": ids.masked_fill(hidden, 0), "labels": ids.masked_fill(~hidden, -100)}


# transformers shares Llama's key heads in one of two ways, by the accelerators that the machine has. Their
# gradients are other sums, so pin one.
@mock.patch.dict(os.environ, TRANSFORMERS_SDPA_FORCE_GQA="1")
def train(model, optimizer, steps=STEPS):
    losses = []
    for _ in range(steps):
        batch = draw_batch(isinstance(model, transformers.BertForMaskedLM))
        loss = model(**{name: each.to(model.device) for name, each in batch.items()}).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    return losses


def main(name="gpt2", stock=False, device="cpu"):
    with contextlib.nullcontext() if stock else roundonce.torch.reproducible():
        model, optimizer = start(name, device=device)
        losses = train(model, optimizer)
    print(f"{name}: loss {losses[0]:.3f} to {losses[-1]:.3f} in {STEPS} steps")
    print(roundonce.torch.fingerprint(model, optimizer))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", nargs="?", choices=MODELS, default="gpt2")
    parser.add_argument("--stock", action="store_true", help="run without roundonce")
    parser.add_argument("--device", default="cpu", help="where to train, such as cuda (default: cpu)")
    transformers.logging.set_verbosity_error()
    main(**vars(parser.parse_args()))
