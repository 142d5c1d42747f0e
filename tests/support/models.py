"""Tiny real models and data sets."""

from pathlib import Path

import pandas as pd

SPECIAL = ["<pad>", "<user>", "<assistant>", "<end>"]
CHARACTERS = "0123456789 +-*=?#.,:\nabcdefghijklmnopqrstuvwxyz"
TEMPLATE = (
    "{% for m in messages %}{{ '<assistant>' if m.role == 'assistant' else '<user>' }}{{ m.content }}<end>"
    "{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)


def make_tokenizer():
    """One token a character; anything unknown is padding."""
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    vocabulary = {token: index for index, token in enumerate([*SPECIAL, *CHARACTERS])}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="<pad>"))
    core.normalizer = normalizers.Lowercase()
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    core.decoder = decoders.Fuse()
    core.add_special_tokens(SPECIAL)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<end>", chat_template=TEMPLATE
    )


def make_model(folder, kind="qwen2", tied=False, classifier=False, seed=0, **fields):
    """Two layers, four heads and two key heads, with biases and norms that are not trivial."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

    sizes = {
        "vocab_size": 64,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "max_position_embeddings": 2048,
        "initializer_range": 0.1,
    }
    ids = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": 3}
    config = AutoConfig.for_model(kind, tie_word_embeddings=tied, **sizes | ids | fields)
    torch.manual_seed(seed)
    if classifier:
        config.num_labels = 1
    model = (AutoModelForSequenceClassification if classifier else AutoModelForCausalLM).from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
        for name, buffer in model.named_buffers():
            if name.endswith("bias"):  # a router's
                buffer.normal_(0, 0.1)
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return Path(folder)


def make_parquet(path, rows=16, data_source="openai/gsm8k"):
    """Sums in verl's schema, with prompts of uneven lengths. ``rows`` is a count, or the rows themselves."""
    if isinstance(rows, int):
        rows = [
            {
                "data_source": data_source,
                "prompt": [{"role": "user", "content": f"{index}+{7 ** (index % 5)}=?"}],
                "reward_model": {"ground_truth": str(index + 7 ** (index % 5))},
                "extra_info": {"index": index},
            }
            for index in range(rows)
        ]
    pd.DataFrame(rows).to_parquet(path)
    return Path(path)


_EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
#: Families that run as transformers' own models, each with the fields that make its difference count.
OTHER_FAMILIES = {
    "mistral": {"sliding_window": 5},
    "gemma2": {
        "tied": True,
        "sliding_window": 5,
        "attn_logit_softcapping": 0.3,
        "final_logit_softcapping": 1.5,
        "query_pre_attn_scalar": 5,
    },
    "granite": {"logits_scaling": 0.5, "attention_multiplier": 0.2, "residual_multiplier": 0.7},
    "phi": {},  # a head with a bias
    "gpt2": {"tied": True},  # learned positions, transposed weights and dropout
    "qwen3_moe": _EXPERTS | {"num_experts": 15, "output_router_logits": True},
    # Latent attention, a dense first layer, and a stored buffer in the router
    "deepseek_v3": _EXPERTS
    | _LATENT
    | {
        "num_key_value_heads": 4,
        "n_routed_experts": 4,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
    },
    "bloom": {"tied": True},  # ALiBi
    "lfm2": {"full_attn_idxs": [1]},  # a convolution over the tokens
}


def make_other_model(folder, kind, **fields):
    return make_model(folder, kind, **OTHER_FAMILIES[kind] | fields)
