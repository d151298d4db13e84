"""A tokenizer of transformers, from the metadata of a GGUF file."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from jaxaccel.checkpoints.end_texts import CODE_ENDS, end_texts
from jaxaccel.checkpoints.gguf_file import settings
from jaxaccel.checkpoints.pre_tokenizers import PRE_TOKENIZERS, pre_tokenizer
from jaxaccel.checkpoints.source import require
from jaxaccel.display.terminal import printable

_UNKNOWN = 2
_CONTROL = 3
_USER_DEFINED = 4
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_LONGEST_PIECE = 256
_QWEN_ARCHITECTURES = ("qwen2", "qwen3", "qwen3moe")
_PHI3_KEEPS_SPACE_AFTER = ("<unk>", "<s>", "<|endoftext|>")
_END_ROLES = ("eos", "eot", "eom", *CODE_ENDS)
_SENTENCE_PIECE_IDS = {"bos_token_id": 1, "eos_token_id": 2}
KINDS = {
    **{"model": str, "pre": str, "tokens": [str], "merges": [str], "token_type": [int], "scores": [float]},
    **{f"{role}_token_id": int for role in ("bos", "unknown", *_END_ROLES)},
    **dict.fromkeys(("add_bos_token", "add_eos_token", "add_space_prefix", "normalizer.nfc"), bool),
    "suppress_tokens": [int],
    "eos_token_ids": [int],
}
"""The settings under `tokenizer.ggml.` that are followed, with their types."""


def _settings(metadata: dict[str, Any]) -> dict[str, Any]:
    fields = settings(metadata, "tokenizer.ggml.", KINDS)
    return _SENTENCE_PIECE_IDS | fields if fields.get("model") == "llama" else fields


def adds_bos(fields: dict[str, Any]) -> bool:
    """Returns whether every text begins with the BOS token, from the settings under `tokenizer.ggml.`."""
    kind = PRE_TOKENIZERS.get(fields.get("pre", ""))
    by_default = fields.get("model") == "llama" or (kind is not None and kind.adds_bos)
    return bool(fields.get("add_bos_token", by_default))


def end_tokens(metadata: dict[str, Any]) -> frozenset[int]:
    """Returns those that the file names and those known by their text, since a template often uses another."""
    fields = _settings(metadata)
    tokens = fields.get("tokens", ())
    texts = end_texts(tokens).union(*(known for role, known in CODE_ENDS.items() if f"{role}_token_id" not in fields))
    named = {fields[f"{role}_token_id"] for role in _END_ROLES if f"{role}_token_id" in fields}
    named.update(fields.get("eos_token_ids", ()))
    return frozenset(named | {id for id, text in enumerate(tokens) if text in texts})


def build(path: Path, metadata: dict[str, Any]) -> Any:
    """Builds the tokenizer that a GGUF file describes.

    Args:
      path: of the file, for errors.
      metadata: all its settings.

    Returns:
      A tokenizer of transformers with the file's chat template, or None if the file has no vocabulary.

    Raises:
      ValueError: if the tokenizer is damaged or of an unsupported kind.
    """
    fields = _settings(metadata)
    template = settings(metadata, "tokenizer.", {"chat_template": str}).get("chat_template")
    if not fields.get("tokens") or fields.get("model") in ("none", "no_vocab"):
        return None
    if metadata.get("general.architecture") in _QWEN_ARCHITECTURES:
        fields.setdefault("pre", "qwen2")
    library = require("tokenizers")
    # transformers copies the tokenizer that it is given through JSON, which takes longer than building it. So it is
    # given an empty one, and its copy is filled.
    empty = library.Tokenizer(library.models.BPE())
    tokenizer = require("transformers").PreTrainedTokenizerFast(tokenizer_object=empty, chat_template=template)
    try:
        _fill(library, tokenizer.backend_tokenizer, fields, _is_phi3(metadata))
    except Exception as error:  # tokenizers raises plain exceptions.
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"the tokenizer of {path} cannot be used: {printable(str(reason))}") from error
    for role, text in _role_tokens(fields).items():
        setattr(tokenizer, f"{role}_token", text)
    return tokenizer


def _is_phi3(metadata: dict[str, Any]) -> bool:
    """Returns whether the tokenizer is that of Phi-3, which no setting says.

    llama.cpp goes by the model's name alone, which a fine-tuned model changes. Phi-4 has the same architecture, with
    byte pairs.
    """
    is_named = re.search("phi-?3", str(metadata.get("general.name")), re.IGNORECASE) is not None
    is_phi = is_named or metadata.get("general.architecture") == "phi3"
    return is_phi and metadata.get("tokenizer.ggml.model") == "llama"


def _role_tokens(fields: dict[str, Any]) -> dict[str, str]:
    """Returns the texts of the BOS and EOS tokens, where the file has them."""
    return {
        role: fields["tokens"][fields[f"{role}_token_id"]] for role in ("bos", "eos") if f"{role}_token_id" in fields
    }


def _fill(library: Any, backend: Any, fields: dict[str, Any], is_phi3: bool) -> None:
    """Makes an empty tokenizer of the `tokenizers` library the one that the settings describe."""
    fillers = {"gpt2": _fill_byte_pairs, "llama": _fill_sentence_pieces}
    if fields["model"] not in fillers:
        raise ValueError(f"its model is {fields['model']!r}, and the supported are {', '.join(fillers)}")
    tokens = fields["tokens"]
    for key in ("bos_token_id", "eos_token_id", "unknown_token_id"):
        if not 0 <= fields.get(key, 0) < len(tokens):
            raise ValueError(f"its {key} is {fields[key]}, and it has {len(tokens)} tokens")
    fillers[fields["model"]](library, backend, fields, {text: id for id, text in enumerate(tokens)})
    backend.add_tokens(
        [
            library.AddedToken(
                text,
                special=kind != _USER_DEFINED,
                normalized=False,
                rstrip=is_phi3 and text not in _PHI3_KEEPS_SPACE_AFTER,
            )
            for text, kind in _added_tokens(fields).items()
        ]
    )
    before = ["bos"] * adds_bos(fields)
    after = ["eos"] * fields.get("add_eos_token", False)
    ids = {role: fields[f"{role}_token_id"] for role in before + after}
    specials = [{"id": role, "ids": [id], "tokens": [tokens[id]]} for role, id in ids.items()]
    backend.post_processor = library.processors.TemplateProcessing([*before, "$A", *after], special_tokens=specials)


def _added_tokens(fields: dict[str, Any]) -> dict[str, int]:
    """Returns the type of each token that is found in a text before the rest is cut."""
    typed = zip(fields["tokens"], fields.get("token_type", ()), strict=False)
    kinds = {text: kind for text, kind in typed if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)}
    # Converters have marked such tokens as plain text, and the template's end of a turn would then be cut into pieces.
    # `</s>` is left as it is marked, since it is also an HTML tag.
    kinds |= dict.fromkeys(sorted(end_texts(fields["tokens"]) - {"</s>"}), _CONTROL)
    return dict.fromkeys(_role_tokens(fields).values(), _CONTROL) | kinds


def _fill_byte_pairs(library: Any, backend: Any, fields: dict[str, Any], vocabulary: dict[str, int]) -> None:
    if "pre" not in fields:
        raise ValueError("the file is too old to say how words are cut (tokenizer.ggml.pre); convert the model again")
    kind = pre_tokenizer(fields["pre"])
    merges = [tuple(merge.split(" ")) for merge in fields["merges"]]
    backend.model = library.models.BPE(vocabulary, merges, ignore_merges=kind.ignore_merges)
    if fields.get("normalizer.nfc", kind.nfc):
        backend.normalizer = library.normalizers.NFC()
    steps = library.pre_tokenizers
    splits = [steps.Split(library.Regex(pattern), "isolated") for pattern in kind.patterns]
    backend.pre_tokenizer = steps.Sequence([*splits, steps.ByteLevel(add_prefix_space=False, use_regex=False)])
    backend.decoder = library.decoders.ByteLevel()


def _fill_sentence_pieces(library: Any, backend: Any, fields: dict[str, Any], vocabulary: dict[str, int]) -> None:
    unknown = fields["tokens"][fields.get("unknown_token_id", 0)]
    merges = _sentence_piece_merges(fields["tokens"], fields["scores"])
    backend.model = library.models.BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True)
    normalizers = [library.normalizers.Replace(" ", _SPACE)]
    decoders = [library.decoders.Replace(_SPACE, " "), library.decoders.ByteFallback(), library.decoders.Fuse()]
    if fields.get("add_space_prefix", True):
        normalizers.insert(0, library.normalizers.Prepend(_SPACE))
        decoders.append(library.decoders.Strip(" ", 1, 0))
    backend.normalizer = library.normalizers.Sequence(normalizers)
    backend.decoder = library.decoders.Sequence(decoders)


def _sentence_piece_merges(tokens: list[str], scores: list[float]) -> list[tuple[str, str]]:
    """Returns the merges that act as SentencePiece does, which joins the neighbours whose union scores best.

    Of equal scores it takes the leftmost, so that in a run of spaces the first piece grows as far as it can. Here the
    longer token, and then the longer left half, comes first to the same effect.
    """
    if len(scores) != len(tokens):
        raise ValueError(f"it has {len(scores)} scores for {len(tokens)} tokens")
    lengths = np.fromiter(map(len, tokens), np.int64, len(tokens))
    ranked = [tokens[id] for id in np.lexsort((-lengths, -np.array(scores, np.float64))).tolist()]
    # Taking each half from here lets the merges share their strings, and not hold a million of their own.
    known = dict(zip(tokens, tokens, strict=True)).get
    return [
        (left, right)
        for text in ranked
        for at in range(min(len(text), _LONGEST_PIECE) - 1, 0, -1)
        if (left := known(text[:at])) and (right := known(text[at:]))
    ]
