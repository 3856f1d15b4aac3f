"""Tiny random models of real families, saved as transformers saves them."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from trainyard_plugins.export.tokenizer import byte_tokenizer

# Weights far larger than the usual 0.02, so that attention is sharp and a wrong position shows.
COMMON = {"vocab_size": 261, "initializer_range": 0.2, "bos_token_id": 256, "eos_token_id": 256, "pad_token_id": None}
BLOCKS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 128}
LLAMA = BLOCKS | {"intermediate_size": 50, "num_key_value_heads": 2, "head_dim": 8}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "output_router_logits": True}
WINDOWS = {"use_sliding_window": True, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 12,
    "kv_lora_rank": 10,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 8,
    "v_head_dim": 6,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
}
DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5},
}
SIZES = {
    "qwen3_5_text": LLAMA | DELTA,
    "jamba": LLAMA | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 4, "intermediate_size": 24},
    "gpt2": BLOCKS,
    "gpt_neox": BLOCKS | {"intermediate_size": 50},
    "mistral": LLAMA | {"sliding_window": 5},
    "gemma2": LLAMA | {"sliding_window": 5, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0},
    "gemma3_text": LLAMA | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "mixtral": LLAMA | {"num_local_experts": 4, "intermediate_size": 24},
    "qwen2_moe": LLAMA | EXPERTS | WINDOWS | {"shared_expert_intermediate_size": 16},
    "qwen3_moe": LLAMA | EXPERTS,
    "gpt_oss": LLAMA | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 24, "sliding_window": 5},
    "deepseek_v3": BLOCKS | LATENT | {"intermediate_size": 50, "moe_intermediate_size": 15, "first_k_dense_replace": 1},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "opt": BLOCKS | {"ffn_dim": 50, "word_embed_proj_dim": 32, "init_std": 0.2},
    "mamba": {"hidden_size": 16, "num_hidden_layers": 1, "state_size": 4},
}


def tiny_config(family, **changes):
    return AutoConfig.for_model(family, **COMMON | SIZES.get(family, LLAMA) | changes)


def save_model(folder, family="llama", shard_size="1GB", **changes):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(tiny_config(family, **changes))
    with torch.no_grad():
        for name, parameter in model.named_parameters():  # gains of 1 and biases of 0 would hide a mix-up
            parameter.add_(torch.randn_like(parameter), alpha=0.1 * (parameter.ndim == 1 or name.endswith("bias")))
    model.save_pretrained(folder, max_shard_size=shard_size)
    byte_tokenizer().save_pretrained(folder)
    return folder


class Bigram(torch.nn.Embedding):
    """A user's own model, with a buffer and a frozen parameter that is drawn at random."""

    def __init__(self):
        super().__init__(257, 257)
        self.register_buffer("prior", torch.linspace(0, 1, 257))
        self.gain = torch.nn.Parameter(torch.rand(257), requires_grad=False)

    def forward(self, tokens):
        return super().forward(tokens) * self.gain + self.prior
