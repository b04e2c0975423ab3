"""A Llama's rotary frequencies are in no state dict, so it must be built or loaded in a block."""

import pytest
import torch
from support import assert_same_bits

import roundonce as ro
from roundonce.torch import reproducible

transformers = pytest.importorskip("transformers")


@torch.no_grad()
def test_a_llama_from_outside_is_refused_until_it_is_loaded_in_a_block(tmp_path):
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "head_dim": 128, "rope_theta": 1e6}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=1)
    outside, ids = transformers.LlamaForCausalLM(config), torch.arange(4)[None]
    outside.save_pretrained(tmp_path)
    with reproducible():
        with pytest.raises(ro.UnsupportedError, match=r"LlamaRotaryEmbedding\.inv_freq.*load the model"):
            outside(ids)
        loaded = transformers.LlamaForCausalLM.from_pretrained(tmp_path)
        built = transformers.LlamaForCausalLM(config)
    built.load_state_dict(outside.state_dict())
    with reproducible():
        assert_same_bits(loaded.bfloat16()(ids).logits, built.bfloat16()(ids).logits)
