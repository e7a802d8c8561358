"""A tiny random model of each family that ONNX Runtime GenAI's builder exports."""

import contextlib
import io
import sys
from pathlib import Path

VOCABULARY = 320
TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
HEAD = {**TEXT, "head_dim": 16}
WINDOWS = {**HEAD, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
LFM = {**TEXT, "layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
GEMMA4 = {**WINDOWS, "global_head_dim": 32, "hidden_size_per_layer_input": 0}
QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
QWEN_VISION |= {"out_hidden_size": 64}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2}


def _sections(*sizes, **more):
    return {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sizes), **more}


def _long_rope():
    factors = {"short_factor": [1.0] * 8, "long_factor": [1.0 + i / 2 for i in range(8)]}
    return {"rope_type": "longrope", "type": "longrope", "rope_theta": 1e4, **factors}


QWEN35 = {
    **TEXT,
    "head_dim": 64,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": _sections(4, 2, 2, mrope_interleaved=True, partial_rotary_factor=0.25),
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}


def _composite(text, vision=None):
    return {"text_config": text} | ({"vision_config": vision} if vision else {})


FAMILIES = {
    "Ernie4_5ForCausalLM": HEAD,
    "GemmaForCausalLM": HEAD,
    "Gemma2ForCausalLM": WINDOWS,
    "Gemma3ForCausalLM": WINDOWS,
    "Gemma3ForConditionalGeneration": _composite(WINDOWS, VISION),
    "Gemma4ForConditionalGeneration": _composite(
        {
            **GEMMA4,
            **EXPERTS,
            "top_k_experts": 2,
            "enable_moe_block": True,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
        }
    ),
    "Gemma4UnifiedForConditionalGeneration": _composite(
        {**GEMMA4, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    ),
    "GptOssForCausalLM": {**WINDOWS, "num_local_experts": 4, "num_experts_per_tok": 2},
    "GraniteForCausalLM": {**TEXT, "logits_scaling": 4.0, "embedding_multiplier": 3.0},
    "GraniteMoeHybridForCausalLM": {
        **TEXT,
        "layer_types": ["attention"] * 2,
        "num_local_experts": 4,
        "shared_intermediate_size": 64,
        "position_embedding_type": "rope",
        "mamba_n_heads": 4,
    },
    "HunYuanDenseV1ForCausalLM": HEAD,
    "Lfm2ForCausalLM": LFM,
    "Lfm2MoeForCausalLM": {**LFM, **EXPERTS, "num_dense_layers": 1},
    "Lfm2VlForConditionalGeneration": _composite({**LFM, "model_type": "lfm2"}, VISION),
    "LlamaForCausalLM": {**TEXT, "tie_word_embeddings": True},
    "MistralForCausalLM": {**TEXT, "sliding_window": 6},
    "Mistral3ForConditionalGeneration": _composite(HEAD, VISION),
    "NemotronForCausalLM": {**TEXT, "head_dim": 32, "hidden_size": 128},
    "OlmoForCausalLM": TEXT,
    "PhiForCausalLM": {**TEXT, "hidden_size": 128},
    "Phi3ForCausalLM": {**TEXT, "original_max_position_embeddings": 128},
    "Phi3ForCausalLM-long": {
        **TEXT,
        "original_max_position_embeddings": 12,
        "rope_parameters": _long_rope(),
    },
    "Qwen2ForCausalLM": TEXT,
    "Qwen2_5_VLForConditionalGeneration": _composite(
        {**TEXT, "rope_parameters": _sections(4, 2, 2)}, QWEN_VISION
    ),
    "Qwen3ForCausalLM": HEAD,
    "Qwen3VLForConditionalGeneration": _composite(
        {**HEAD, "rope_parameters": _sections(4, 2, 2, mrope_interleaved=True)}, QWEN_VISION
    ),
    "Qwen3_5ForConditionalGeneration": _composite(QWEN35, QWEN_VISION),
    "Qwen3_5MoeForConditionalGeneration": _composite(
        {**QWEN35, **EXPERTS, "shared_expert_intermediate_size": 64}, QWEN_VISION
    ),
    "SmolLM3ForCausalLM": {**TEXT, "no_rope_layer_interval": 4},
    "WhisperForConditionalGeneration": {
        "vocab_size": VOCABULARY,
        "d_model": 64,
        "max_target_positions": 64,
        "init_std": 0.1,
        "decoder_start_token_id": 1,
        **{key: TEXT[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id")},
        **{
            f"{side}_{name}": size
            for side in ("encoder", "decoder")
            for name, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 128}.items()
        },
    },
}


def _checkpoint(family, folder):
    import torch
    import transformers
    from tokenizers import Tokenizer, models

    kind = getattr(transformers, family.partition("-")[0])
    torch.manual_seed(0)
    model = kind(kind.config_class(**FAMILIES[family]))
    with torch.no_grad():
        for parameter in model.parameters():  # Biases of 0 and scales of 1 would hide mistakes.
            if parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
    weights = model.state_dict()
    if family.startswith("GptOss"):  # The builder reads its experts in their published MXFP4 form.
        for name, weight in list(weights.items()):
            if name.endswith(("gate_up_proj", "down_proj")):
                blocks = len(weight), weight.shape[2], weight.shape[1] // 32
                weights[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
                weights[f"{name}_scales"] = torch.full(blocks, 122, dtype=torch.uint8)
    model.save_pretrained(folder, state_dict=weights)
    words = models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w3")
    special = {"pad_token": "w0", "bos_token": "w1", "eos_token": "w2"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), **special)
    tokenizer.save_pretrained(folder)


def _as_the_builder_expects(family, config):
    """For Gemma it reads settings that Transformers has since moved."""
    text = config.get_text_config()
    if family.startswith("Gemma3"):
        text.rope_parameters |= {"rope_type": "default", "rope_theta": 1e6}
        text.rope_local_base_freq = 1e4
    if family.startswith("Gemma4"):
        text.allow_global_per_layer_attribute_access = True
        config.allow_global_per_layer_attribute_access = True
        text.global_head_dim, text.num_global_key_value_heads = 32, 1


def build(family, precision, root):
    """Export a family with the builder's defaults for a CPU, and return the folder."""
    import torch  # noqa: F401  (conda's needs its own libstdc++ to be loaded first)
    import onnxruntime_genai  # isort: skip

    sys.path.append(str(Path(onnxruntime_genai.__file__).parent / "models"))
    from onnxruntime_genai.models import builder

    source, folder = root / f"{family}-source", root / f"{family}-{precision}"
    if not (source / "tokenizer.json").exists():
        _checkpoint(family, source)
    arguments = None, str(source), str(folder), precision, "cpu", str(root / "cache")
    with contextlib.redirect_stdout(io.StringIO()):
        parsed = builder.parse_extra_options(*arguments, ["hf_token=false"])
        _as_the_builder_expects(family, parsed["hf_details"]["hf_config"])
        builder.create_model(*arguments, **parsed)
    return folder
