"""The pooling and normalization of a folder that sentence-transformers saved."""

import json
from pathlib import Path
from typing import Any

from jaxaccel.checkpoints.fields import Fields
from jaxaccel.checkpoints.folder import read_json
from jaxaccel.models.checks import MAX_SIZE
from jaxaccel.models.pooling import SentenceEmbedding

MODULES = "modules.json"
_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
"""Earlier versions save a flag for each mode. Their vectors are concatenated in this order."""
_POOLING = Fields(followed=(*_FLAGS, "pooling_mode", "include_prompt"), harmless=("*embedding_dimension",))
_NORMALIZE = Fields(
    followed=(), neutral=dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")
)
_TRANSFORMER = Fields(
    followed=("max_seq_length", "do_lower_case"),
    harmless=("unpad_inputs",),
    neutral={
        "transformer_task": "feature-extraction",
        "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
        "module_output_name": "token_embeddings",
        "processing_kwargs": {},
    },
)
_MODEL = Fields(
    followed=("prompts", "default_prompt_name", "truncate_dim"),
    harmless=("__version__", "similarity_fn_name"),
    neutral={"model_type": "SentenceTransformer"},
)


def read_sentence_embedding(folder: Path) -> SentenceEmbedding:
    """Returns what the folder's modules do around its encoder, or raises `ValueError` for what is not followed."""
    try:
        return _read(folder)
    except (ValueError, KeyError, TypeError, FileNotFoundError) as error:
        reason = f"they lack {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"the sentence-transformers modules of {folder} cannot be used: {reason}") from error


def _read(folder: Path) -> SentenceEmbedding:
    modules = json.loads((folder / MODULES).read_bytes())
    kinds = [_kind(module["type"]) for module in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]) or modules[0]["path"]:
        raise ValueError(
            f"they are {kinds!r:.200}, and the supported are a Transformer in the folder itself, then Pooling, "
            "and then Normalize or nothing"
        )
    files = [folder / Path(module["path"]).name / "config.json" for module in modules[1:]]
    pooling = read_json(files[0])
    _POOLING.check(pooling)
    for file in files[1:]:
        _optional_settings(file, _NORMALIZE)
    transformer = _optional_settings(folder / "sentence_bert_config.json", _TRANSFORMER)
    model = _optional_settings(folder / "config_sentence_transformers.json", _MODEL)

    modes = pooling.get("pooling_mode") or [mode for flag, mode in _FLAGS.items() if pooling.get(flag)] or "mean"
    prompt = model["prompts"][model["default_prompt_name"]] if model.get("default_prompt_name") else ""
    if prompt and not pooling.get("include_prompt", True):
        raise ValueError("include_prompt=False is not supported beside a default prompt")
    tokenizer = _optional_settings(folder / "tokenizer_config.json")
    max_tokens = transformer.get("max_seq_length") or tokenizer.get("model_max_length") or MAX_SIZE
    return SentenceEmbedding(
        modes=(modes,) if isinstance(modes, str) else tuple(modes),
        normalized="Normalize" in kinds,
        features=model.get("truncate_dim") or MAX_SIZE,
        max_tokens=min(max_tokens, MAX_SIZE),
        prompt=prompt,
        lowercase=transformer.get("do_lower_case") or False,
    )


def _kind(class_path: object) -> str:
    """Returns the name of one of sentence-transformers' own classes, and the whole path of any other."""
    path = str(class_path)
    return path.rpartition(".")[2] if path.startswith("sentence_transformers.") else path


def _optional_settings(file: Path, fields: Fields | None = None) -> dict[str, Any]:
    settings = read_json(file) if file.exists() else {}
    if fields:
        fields.check(settings)
    return settings
