"""Keys of config.json that vLLM's classes read. The makers' files have them, and transformers does not write them."""

from qpipe.support.files import Json

_SIGMOID_ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}


def _implied(config: Json) -> Json:
    hidden, heads, rope = config["hidden_size"], config["num_attention_heads"], config.get("rope_parameters") or {}
    head_dim = config.get("head_dim") or hidden // heads
    match config["model_type"]:
        case "deepseek_v3" | "deepseek_v32" | "glm_moe_dsa":
            return _SIGMOID_ROUTER
        case "glm4_moe_lite":
            return _SIGMOID_ROUTER | {"first_k_dense_replace": config.get("mlp_layer_types", ["dense"]).count("dense")}
        case "glm4_moe":
            return {"head_dim": head_dim}
        case "lfm2":
            return {"conv_dim": hidden, "block_dim": hidden}
        case "minimax_m2":
            rotated = int(head_dim * rope.get("partial_rotary_factor", 1))
            return {"rotary_dim": rotated, "scoring_func": "sigmoid", "use_routing_bias": True}
        case "ministral3" if "llama_4_scaling_beta" in rope:
            length = {"original_max_position_embeddings": rope["original_max_position_embeddings"]}
            return {"llama_4_scaling": length | {"beta": rope["llama_4_scaling_beta"]}}
        case "qwen3_vl_moe_text":
            return {"norm_topk_prob": True}
    return {}


def with_implied_keys(config: Json) -> Json:
    """The config's own win."""
    if isinstance(text := config.get("text_config"), dict):
        return config | {"text_config": with_implied_keys(text)}
    is_whole = {"model_type", "hidden_size", "num_attention_heads"} <= config.keys()
    return config | {key: own for key, own in _implied(config).items() if key not in config} if is_whole else config
