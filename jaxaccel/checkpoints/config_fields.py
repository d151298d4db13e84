"""What `config.json` may hold, and whether it describes the task that we run."""

from typing import Any

from jaxaccel.checkpoints.fields import Fields
from jaxaccel.checkpoints.generation_config import GENERATION

# transformers ignores a field of one family in the configuration of another, so one list serves them all.
_FOLLOWED = """
    model_type architectures transformers_weights quantization_config vocab_size tie_word_embeddings
    hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim hidden_act
    attention_bias mlp_bias rms_norm_eps layer_norm_eps max_position_embeddings is_causal is_decoder
    rope_parameters rope_scaling rope_theta partial_rotary_factor original_max_position_embeddings
    sliding_window use_sliding_window max_window_layers layer_types sliding_window_pattern
    hidden_activation query_pre_attn_scalar final_logit_softcapping rope_local_base_freq
    num_experts num_local_experts num_experts_per_tok moe_intermediate_size norm_topk_prob decoder_sparse_step
    mlp_only_layers
    n_embd n_inner n_layer n_head n_positions activation_function layer_norm_epsilon
    dim hidden_dim n_layers n_heads activation type_vocab_size pad_token_id id2label num_labels problem_type
"""
_TRAINING = """
    *dropout* *_pdrop *layerdrop initializer_* init_std gradient_checkpointing pretraining_tp finetuning_task
    sinusoidal_pos_embds summary_* class_weight* pos_weight label_smoothing* loss_* *_loss *_loss_*
    learning_rate weight_decay *batch_size *epochs seed line_by_line training pre_trained mlm_probability
"""
# Other names for sizes and for parts that have tensors. Every tensor is checked, and one too many is refused.
_SHOWN_BY_TENSORS = """
    embedding_size emb_size embed_dim n_embed d_model d_ff n_vocab num_layers num_classes cross_attention_hidden_size
    multiple_of ffn_dim_multiplier make_vocab_size_divisible_by pad_vocab_size_multiple lstm_embedding_size
    bias use_bias qkv_bias add_qkv_bias add_bias_linear lm_head_bias use_qk_norm shared_expert_intermediate_size
    task_type_vocab_size use_task_id adapters prediction_heads cell structure
"""
# How transformers computes and returns the same values.
_EXECUTION = """
    dtype torch_dtype use_bfloat16 bf16 fp16 torchscript return_dict output_past chunk_size_feed_forward
    attn_implementation *flash_att* reorder_and_upcast_attn tf_legacy_loss auto_map custom_pipelines
    use_return_dict attention_softmax_in_fp32 output_attention output_intermediate output_router_logits
    use_liger* use_xformers use_memory_efficient_attention use_sdpa fuse device device_map low_cpu_mem_usage
"""
# Left by other tools, by earlier versions of transformers and by the original BERT and GPT-2. It reads none of them.
_NOTES = """
    _* *_version *_token_id *_token_ids label2id name *name_or_path model_name license language languages
    version author authors organization description created* tags metadata model_id model_path base_model* dataset*
    task tasks task_name pipeline_tag library_name labels label_list label_names threshold thresholds init_class
    task_specific_params function_to_apply is_llama_config is_bitnet_config unsloth* transformers.js_config
    sentence_transformers sbert_ce_* export_model_type neuron widget* tie_weights_ directionality pooler_*
    n_special predict_special_tokens total_flos xla_device keys_to_ignore_at_inference dual_chunk_attention_config
    n_ctx max_sequence_length max_seq_length max_seq_len max_len *model_max_length seq_length seq_len
    context_length max_context_length *_token tokenizer_* do_lower_case padding_side
"""
CONFIG = Fields(
    followed=_FOLLOWED.split(),
    # Whether generation's fields count here depends on whether they have a file of their own.
    harmless=(
        *(_TRAINING + _SHOWN_BY_TENSORS + _EXECUTION + _NOTES).split(),
        *GENERATION.followed,
        *GENERATION.harmless,
        *GENERATION.neutral,
    ),
    neutral={
        **dict.fromkeys(("is_encoder_decoder", "tie_encoder_decoder", "add_cross_attention"), False),
        **dict.fromkeys(("qk_layernorm", "scale_attn_by_inverse_layer_idx"), False),
        **dict.fromkeys(("rope_interleaved", "rope_traditional", "use_mrope"), False),
        "use_bidirectional_attention": False,
        "attn_logit_softcapping": None,
        # Left in Phi-4-mini's configuration by the code that trained it.
        "full_attn_mod": 1,
        "interpolate_factor": 1,
        "scale_attn_weights": True,
        "position_embedding_type": "absolute",
        "pruned_heads": {},
        "per_layer_config": {},
        "pool_act": "tanh",
        "prefix": "",
    },
)

_GENERATING = ("ForCausalLM", "LMHeadModel")
_CLASSIFYING = ("ForSequenceClassification",)
# Fine-tuning may leave these names in place. Their own heads are found by the tensors, and refused.
_PRETRAINING = ("ForMaskedLM", "ForPreTraining")


def check_task(settings: dict[str, Any], generates: bool) -> None:
    """Raises `ValueError` if the model was saved for another task, whose head may have the same tensors as ours."""
    names = settings.get("architectures") or []
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise ValueError(f"architectures must be a list of names, not {names!r:.80}")
    endings = _GENERATING if generates else _CLASSIFYING + _PRETRAINING
    headless = f"{settings['model_type']}model"
    if names and not any(name.endswith(endings) or name.lower() == headless for name in names):
        task = "generate text" if generates else "classify whole texts"
        raise ValueError(
            f"architectures names {names[0]!r:.80}, which is for another task; load a model that was trained to "
            f"{task}, or if this class computes the same as transformers' own for that, name that one in a copy"
        )
