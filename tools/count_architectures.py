"""Count the architectures of transformers that `reproducible` covers, when tiny. See counting.py.

One recipe shrinks every configuration and makes up its inputs. An architecture that stock PyTorch cannot run
that way is left out. Each is built in the block, and run with dropout too.
"""

import contextlib
import copy
import inspect
import random
import re

import numpy as np
import torch
import transformers
from counting import count, inaccuracy, tensors_in, with_gradients
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from roundonce.torch import reproducible

MOST_PARAMETERS, MOST_MODULES = 6_000_000, 600
LENGTH, SIDE, VOCABULARY = 12, 64, 128
# A setting whose name matches is at most this.
LIMITS = {
    "vocab_size$": VOCABULARY,
    "(^|_)(n|num)_(hidden_|encoder_|decoder_)?layers?$|coder_layers$|^depth$": 2,
    "heads?$": 2,
    "head_(dim|size)$|^d_kv$|^d_head$|^kv_channels$": 16,
    "rotary_dim$|lora_rank$": 8,
    "intermediate_size|ffn|^d_ff$|inner|^dff$|mlp_dim": 64,
    "hidden_(size|dim)$|d_model$|embd$|emb(ed|edding)?_(dim|size)$|^dim$": 32,
    "experts$": 4,
    "experts_per_tok|top_?k$": 2,
    "^n_group$|^topk_group$|^first_k_dense_replace$": 1,
    "^image_size$": SIDE,
}


def shrink(config):
    for name, value in list(vars(config).items()):
        limit = next((limit for pattern, limit in LIMITS.items() if re.search(pattern, name)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            shrink(value)
        elif type(value) is int and name.endswith(("token_id", "token_index")) and value >= VOCABULARY:
            setattr(config, name, VOCABULARY - 1)
        elif type(value) is int and limit and value > limit:
            setattr(config, name, limit)
        elif name == "depths":
            config.depths = [1] * len(value)
        elif name == "hidden_sizes" and value:
            config.hidden_sizes = [max(each // 8, 8) for each in value]
    for name, value in list(vars(config).items()):  # one layer of each of the first two kinds
        if name.endswith(("layer_types", "layers_block_type")) and value:
            setattr(config, name, [*dict.fromkeys(value), value[0]][:2])
    return config


def inputs_for(model):
    config, takes = model.config, inspect.signature(model.forward).parameters
    seen = getattr(config, "vision_config", None) or config
    side = getattr(seen, "image_size", None) or SIDE
    makers = {
        "input_ids": lambda: torch.randint(3, VOCABULARY - 9, (2, LENGTH)),
        "pixel_values": lambda: torch.randn(2, getattr(seen, "num_channels", 3), *np.broadcast_to(side, 2)),
        "input_values": lambda: torch.randn(2, 4000),
        "input_features": lambda: torch.randn(2, config.num_mel_bins, 2 * config.max_source_positions),
    }
    names = {model.main_input_name if model.main_input_name in takes else "input_ids"}
    if hasattr(model, "get_text_features") and "pixel_values" in takes:
        names |= {"input_ids", "pixel_values"}
    inputs = {name: makers[name]() for name in sorted(names)}
    return inputs | ({"decoder_input_ids": makers["input_ids"]()} if "decoder_input_ids" in takes else {})


def seed():
    for each in (random.seed, np.random.seed, torch.manual_seed):
        each(0)


def outcome(model, inputs, dtype=torch.float32):
    seed()
    inputs = {name: each.to(dtype) if each.is_floating_point() else each for name, each in inputs.items()}
    results = [each for each in tensors_in(model(**inputs)) if each.is_floating_point()]
    return with_gradients(results, list(model.parameters()))


class WithOurChoices(torch.overrides.TorchFunctionMode):
    """Give stock our random masks, and our ties in `topk`, of which an untrained router has many."""

    def __torch_function__(self, function, types, args=(), keywords=None):
        def topk(x, k, dim=-1, largest=True, sorted=True):
            found = x.sort(dim=dim, descending=largest, stable=True)
            return torch.return_types.topk([each.narrow(dim, 0, k) for each in found])

        if function is torch.rand:
            with reproducible():
                return function(*args, **keywords or {})
        return (topk if function in (torch.topk, torch.Tensor.topk) else function)(*args, **keywords or {})


def build(config):
    seed()
    return transformers.AutoModel.from_config(copy.deepcopy(config), dtype=torch.float32).eval()


def runs_in_stock(config):
    try:
        outcome(model := build(config), inputs := inputs_for(model))
        outcome(model.train(), inputs)
    except Exception:
        return False
    return True


def try_architecture(name, checks_values):
    try:
        config = shrink(transformers.AutoConfig.for_model(name))
        with torch.device("meta"):
            outline = build(config)
        if outline.num_parameters() > MOST_PARAMETERS or len([*outline.modules()]) > MOST_MODULES:
            return None
    except Exception:
        return None
    try:  # before stock, whose tables of positions some models would keep for us
        with reproducible():
            inputs = inputs_for(model := build(config))
            spare = copy.deepcopy(model)
            ours, trained = outcome(model, inputs), outcome(model.train(), inputs)
    except Exception:
        if runs_in_stock(config):
            raise
        return None
    if not checks_values:
        return ours + trained, None
    if not runs_in_stock(config):
        return None
    with WithOurChoices():
        stock, exact = outcome(copy.deepcopy(spare), inputs), None
        with contextlib.suppress(Exception):  # not every model runs in float64
            exact = outcome(spare.double(), inputs, torch.float64)
    return ours + trained, inaccuracy(ours, stock, exact)


if __name__ == "__main__":
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    count(__doc__, MODEL_MAPPING_NAMES, try_architecture, 0.99)
