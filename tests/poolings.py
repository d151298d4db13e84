"""Small sentence-transformers folders on the random BERT, the same for the tests and for their reference values."""

import json

from safetensors.numpy import save_file

from tests import families

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "query", ":", "the", "cat", "sat", "on", "a", "mat", "."]
TEXTS = ["the cat sat on a mat . the mat sat on a cat .", "The Cat", "", "a mat ."]
MANY_FLAGS = {f"pooling_mode_{name}": True for name in ("mean_tokens", "cls_token", "max_tokens", "lasttoken")}
CASES = {
    "flags": {"pooling": {"word_embedding_dimension": 64, **MANY_FLAGS}},
    "cls": {"pooling": {"embedding_dimension": 64, "pooling_mode": "cls"}, "more": ["Normalize"]},
    "weighted": {
        "pooling": {"embedding_dimension": 64, "pooling_mode": ["weightedmean", "mean_sqrt_len_tokens"]},
        "transformer": {"max_seq_length": 20, "do_lower_case": True},
    },
    "prompted": {
        "pooling": {"embedding_dimension": 64, "pooling_mode": "mean"},
        "more": ["Normalize"],
        "model": {"prompts": {"query": "query : "}, "default_prompt_name": "query", "truncate_dim": 24},
    },
}


def write(folder, name, **changes):
    case = CASES[name] | changes
    families.write(folder, "bert")
    body = {key.removeprefix("bert."): w for key, w in families.tensors("bert").items() if key.startswith("bert.")}
    save_file(body, folder / "model.safetensors", {"format": "pt"})
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    kinds = ["Transformer", "Pooling", *case.get("more", [])]
    files = {
        "modules.json": [
            {"idx": n, "name": str(n), "path": f"{n}_{kind}" * bool(n), "type": f"sentence_transformers.models.{kind}"}
            for n, kind in enumerate(kinds)
        ],
        "1_Pooling/config.json": case["pooling"],
        "sentence_bert_config.json": case.get("transformer", {}),
        "config_sentence_transformers.json": {"__version__": {}, **case.get("model", {})},
        "tokenizer_config.json": {"tokenizer_class": "BertTokenizer", "do_lower_case": False},
    }
    for file, content in files.items():
        (folder / file).write_text(json.dumps(content))
    return folder
