"""Which models' own arithmetic depends on length, padding or a cache. docs/models.md has these as a table."""

import pytest
import torch

from roundonce.torch import reproducible

pytestmark = pytest.mark.slow

DENSE = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
LINEAR = {f"linear_{name}": 8 for name in ("key_head_dim", "value_head_dim")}
LINEAR |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "head_dim": 8}
LINEAR |= {"layer_types": ["linear_attention", "full_attention"], "mlp_only_layers": [0, 1]}
MAMBA = {"hidden_size": 16, "num_heads": 4, "head_dim": 8, "state_size": 8, "n_groups": 1, "chunk_size": 8}
# Each model's settings, and what changes its bits.
MODELS = {
    "llama": (DENSE, set()),
    "mixtral": (DENSE | {"num_local_experts": 4}, set()),
    "mpt": ({"d_model": 16, "n_heads": 2}, {"length", "cache"}),
    "mamba2": (MAMBA, {"padding", "cache"}),
    "qwen3_next": (DENSE | LINEAR, {"padding", "cache"}),
}


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_what_changes_a_rows_logits(name):
    from transformers import AutoConfig, AutoModelForCausalLM

    settings, changing = MODELS[name]
    config = AutoConfig.for_model(name, vocab_size=16, num_hidden_layers=2, initializer_range=0.3, **settings)
    with reproducible(), torch.random.fork_rng():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config).eval()
        ids = torch.randint(3, 16, (2, 74))  # past a chunk of linear attention
        row, mask = ids[:1, :70], (torch.arange(73) >= 3).long()[None]
        padded, positions = torch.nn.functional.pad(row, (3, 0)), (mask.cumsum(1) - 1).clamp(min=0)
        options = {"output_logits": True, "return_dict_in_generate": True, "use_cache": True}
        drawn = model.generate(row, max_new_tokens=3, min_new_tokens=3, **options)
        alone = model(row).logits
        pairs = {
            "batch": (model(ids[:, :70]).logits[:1], alone),
            "length": (model(ids[:1]).logits[:, :70], alone),
            "padding": (model(padded, attention_mask=mask, position_ids=positions).logits[:, 3:], alone),
            "cache": (torch.stack(drawn.logits, 1), model(drawn.sequences[:, :-1]).logits[:, -3:]),
        }
        if name == "llama":
            assert not torch.equal(model(padded, attention_mask=mask).logits[:, 3:], alone)
    for found, wanted in pairs.values():
        torch.testing.assert_close(found, wanted, rtol=0, atol=1e-4)  # only roundings differ
    assert {way for way, pair in pairs.items() if not torch.equal(*pair)} == changing
