"""Shrinks the default config of any architecture, so that a random model of it builds in milliseconds."""

import copy

from transformers import CONFIG_MAPPING, PreTrainedConfig

VOCABULARY_SIZE = 340
LAYER_COUNT = 2
LAYER_COUNT_NAMES = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers", "decoder_layers")
# Maps a size to the config attributes that are set to it, if their default is a positive integer.
SIZES = {
    64: """hidden_size d_model n_embd n_embed dim emb_dim embed_dim embedding_size embedding_dim word_embed_proj_dim
        input_embedding_size output_embedding_size pooler_hidden_size out_hidden_size projection_dim text_hidden_size
        vision_output_dim projector_input_dim projector_output_dim lru_width projector_hidden_size mm_hidden_size""",
    32: """intermediate_size ffn_dim d_ff dff n_inner d_inner hidden_dim ffn_hidden_size moe_intermediate_size
        encoder_ffn_dim decoder_ffn_dim intermediate_size_mlp shared_intermediate_size shared_expert_intermediate_size
        expert_ffn_hidden_size dense_intermediate_size moe_shared_expert_intermediate_size mlp_dim
        prefix_dense_intermediate_size base_channels latent_channels image_token_embed_dim
        shared_experts_intermediate_size""",
    16: """head_dim d_head kv_channels attention_head_dim global_head_dim v_head_dim kv_lora_rank q_lora_rank
        o_lora_rank index_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim swa_head_dim
        hidden_size_per_layer_input entity_emb_size entity_vocab_size dim_head state_size ssm_state_size""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_chunk_size chunk_size laurel_rank mamba_d_state
        sliding_window attention_chunk_size window_size attention_window_size sliding_window_size codebook_size""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads decoder_attention_heads
        num_key_value_heads num_kv_heads num_experts num_local_experts n_routed_experts moe_num_experts index_n_heads
        linear_num_key_heads linear_num_value_heads linear_num_heads swa_num_attention_heads swa_num_key_value_heads""",
    2: "num_experts_per_tok moe_topk moe_k moe_top_k num_experts_per_token top_k_experts zero_expert_num",
    1: "n_group num_expert_group topk_group first_k_dense_replace num_dense_layers depth",
    VOCABULARY_SIZE: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
}
SIZE_BY_NAME = {name: size for size, names in SIZES.items() for name in names.split()}
SIZE_BY_NAME |= dict.fromkeys(LAYER_COUNT_NAMES, LAYER_COUNT)


def build_mrope(*sections):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": list(sections)}}


MROPE = build_mrope(2, 3, 3)
ZAMBA_ATTENTION = {"attention_hidden_size": 128, "attention_head_dim": 32}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}
EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
# Constructor arguments for which `_shrink_config` gives invalid values, by the model_type of a (nested) config.
OVERRIDES = {
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "ministral": {"head_dim": 16},
    **dict.fromkeys(["glm4v_text", "glm_ocr_text", "paddleocr_vl_text", "cosmos3_edge_text"], MROPE),
    **dict.fromkeys(["qwen2_vl_text", "qwen2_5_vl_text", "qwen2_5_omni_text"], MROPE),
    "qwen2_5_omni_thinker": {"vision_start_token_id": 4},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 4},
    "chameleon": {"vocabulary_map": {"<image>": 4}},
    "molmo3": {"adapter_config": {"vision_feature_layer": [0, 1]}},
    "blt_local_encoder": {"hidden_size_global": 64},
    "blt_local_decoder": {"hidden_size_global": 64},
    "apertus1p5": {"image_token_offset": 324, "audio_token_offset": 332},
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 50},
    "cohere_compass_text": {"rope_parameters": {"full_attention": build_mrope(3, 3, 2)["rope_parameters"]}},
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": EXPERTS | {"mlp_layer_types": ["dense", "sparse"]},
    "deepseek_v2": EXPERTS,
    "deepseek_v4": {"head_dim": 64, "index_head_dim": 64, "o_groups": 2},
    "dory": {
        "n_input_layers": 2,
        "n_recurrent_layers": 2,
        "n_output_layers": 2,
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention", "mlp", "full_attention", "mlp", "full_attention", "mlp"],
    },
    "dots1": EXPERTS,
    "dots3_note_audio_encoder": {"adapter_input_size": 64, "adapter_out_dim": 64, "downsample_hidden_size": 8},
    "dots3_note_text": {"per_layer_config": {1: {"head_dim": 16}}, "head_dim": 16},
    "dots3_note_vision_encoder": {"adapter_in_dim": 64, "adapter_out_dim": 64},
    "ernie4_5_vl_moe_text": build_mrope(3, 3, 2) | {"moe_intermediate_size": [32, 16]},
    "esm": {"vocab_size": VOCABULARY_SIZE, "pad_token_id": 1, "mask_token_id": 4},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 128},
    "funnel": {"architectures": ["FunnelModel"], "block_sizes": [1, 1], "block_repeats": [1, 1]},
    "gemma3n_text": {"num_kv_shared_layers": 0, "intermediate_size": 32},
    "glm4v_moe_text": build_mrope(2, 1, 1),
    "granite4_vision": {"downsample_rate": "1/1", "deepstack_layer_map": [[0, 0]], "spatial_target_layers": [1]},
    "granitemoehybrid": MAMBA | {"layer_types": ["linear_attention", "full_attention"]},
    "hunyuan_vl_text": build_mrope(2, 2, 2, 2) | {"head_dim": 16},
    "hy_v4_vl_text": build_mrope(2, 1, 1),
    "kolibri1_1": {"index_layers": [1], "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "nemotron": {"num_key_value_heads": 4},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "step3p5": {"sliding_window": 8},
    "wavtokenizer_encoder": {"codebook_dim": 64},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 128, "num_hidden_layers": 3, "layers_block_type": ["hybrid"] * 3},
    "zaya": {"num_experts_per_tok": 1},
    "zamba2": {"n_mamba_heads": 8, "mamba_headdim": 16, "hybrid_layer_ids": [1]} | ZAMBA_ATTENTION,
}


def build_tiny_config(model_type, **config_overrides):
    config_class = CONFIG_MAPPING[model_type]
    arguments = _shrink_config(config_class())
    del arguments["model_type"]
    return config_class(**arguments | config_overrides)


def _shrink_config(config):
    arguments = config.to_dict()
    layer_count = next((arguments[name] for name in LAYER_COUNT_NAMES if arguments.get(name)), None)
    overrides = copy.deepcopy(OVERRIDES.get(config.model_type, {}))
    for name, value in arguments.items():
        if isinstance(child := vars(config).get(name), PreTrainedConfig):
            arguments[name] = _shrink_config(child) | overrides.pop(name, {})
        elif name in SIZE_BY_NAME and type(value) is int and value > 0:
            arguments[name] = SIZE_BY_NAME[name]
        elif name.endswith(("_token_id", "_token_index")) and type(value) is int and value >= VOCABULARY_SIZE:
            arguments[name] = 3 if name.startswith(("pad", "bos", "eos")) else 4
        elif isinstance(value, list) and len(value) == layer_count and "token" not in name:
            # Keep two different layer types if the list has them.
            arguments[name] = [value[0], next((layer_type for layer_type in value if layer_type != value[0]), value[0])]
        elif name in ("initializer_range", "init_std"):
            arguments[name] = 0.2  # large enough that a wrong mask changes the outputs
    arguments.pop("per_layer_config", None)  # derived from layer_types
    if arguments.get("qk_rope_head_dim"):
        arguments = {name: value for name, value in arguments.items() if name not in ("head_dim", "qk_head_dim")}
    return arguments | overrides
