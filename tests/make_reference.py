"""Writes `data/transformers.npz`, so that the tests need no PyTorch.

With PyTorch and sentence-transformers: `python -m tests.make_reference`.
"""

import json
import tempfile
from pathlib import Path

import numpy as np

from jaxaccel.cli import DEFAULT_CLASSIFIER, DEFAULT_MODEL
from tests import families, generation_settings, poolings
from tests.tiny_llama import IDS, VARIANTS, write_checkpoint

PATH = Path(__file__).parent / "data" / "transformers.npz"
CHAT = [{"role": "user", "content": "Why is the sky blue?"}]
GPT2 = "distilbert/distilgpt2"
REAL_ENCODERS = ("google-bert/bert-base-uncased", "FacebookAI/roberta-base")
TEXTS = ["A fine film.", "", "It is dull, far too long, and nobody in it can act \N{LLAMA}", "Not bad"]
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
PAIRS = [("Where is Rome?", "Rome is in Italy."), ("Where is Rome?", "Cats sleep a lot."), ("Who sleeps?", "Cats do.")]
# Every so many positions of the small models, and tokens of the real model's vocabulary, are kept.
POSITION_STEP = 13
VOCABULARY_STEP = 211


def other_families():
    """The names and shapes of the tensors come from transformers' own modules."""
    import torch
    import transformers

    def kind(name):
        return (
            transformers.AutoModelForSequenceClassification
            if name in families.ENCODERS
            else transformers.AutoModelForCausalLM
        )

    shapes = {}
    values = {}
    for name, settings in families.SETTINGS.items():
        plain = {key: value for key, value in settings.items() if key != "quantization_config"}
        model = kind(name).from_config(transformers.AutoConfig.for_model(**plain))
        shapes[name] = {key: list(tensor.shape) for key, tensor in model.named_parameters()}
    families.SHAPES.write_text(json.dumps(shapes, separators=(",", ":")) + "\n")
    for name in families.SETTINGS:
        with tempfile.TemporaryDirectory() as folder, torch.no_grad(), torch.compiler.set_stance("force_eager"):
            model = kind(name).from_pretrained(families.write(Path(folder), name), dtype=torch.float32)
            sequences = families.SEQUENCES if name in families.ENCODERS else [IDS[:40]]
            values[f"family_{name}"] = np.concatenate(
                [model(torch.tensor(ids)[None]).logits.numpy() for ids in sequences]
            )
            if name in families.LONG:
                long = model(torch.tensor(families.LONG_IDS)[None]).logits.numpy()
                values[f"long_{name}"] = long[0, :: families.LONG_STEP]
                # Dynamic scaling keeps the frequencies of the longest sequence so far, until a short one comes.
                prompt = torch.tensor(IDS[:30])[None]
                options = {"do_sample": False, "eos_token_id": None, "attention_mask": torch.ones_like(prompt)}
                values[f"tokens_{name}"] = model.generate(prompt, max_new_tokens=24, **options)[0, 30:].numpy()
    # Both have real bodies, and heads that were never trained.
    for name in REAL_ENCODERS:
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            model = kind("bert").from_pretrained(families.with_head(Path(folder), name), dtype=torch.float32)
            tokenizer = transformers.AutoTokenizer.from_pretrained(name)
            values[name.split("/")[1]] = model(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits.numpy()
    return values


def sentence_models():
    """Embeddings with each kind of pooling, and a cross-encoder's logits."""
    import sentence_transformers as library
    import torch

    values = {"embeddings": library.SentenceTransformer(EMBEDDER).encode(TEXTS)}
    for name in poolings.CASES:
        with tempfile.TemporaryDirectory() as folder:
            model = library.SentenceTransformer(str(poolings.write(Path(folder), name)))
            values[f"pooled_{name}"] = model.encode(poolings.TEXTS)
    values["ranked"] = library.CrossEncoder(RANKER, activation_fn=torch.nn.Identity()).predict(PAIRS)
    return values


def generated_with_settings():
    """For each case of settings, the greedy answer to each prompt, without its end token."""
    import torch
    import transformers

    answers = {}
    for name, settings in generation_settings.CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            source = generation_settings.write(Path(folder), settings)
            model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        ends = np.ravel(model.generation_config.eos_token_id)
        answers[name] = []
        for prompt in generation_settings.PROMPTS:
            ids = torch.tensor([prompt])
            whole = model.generate(
                ids, attention_mask=torch.ones_like(ids), max_new_tokens=generation_settings.NEW_TOKENS
            )
            answers[name].append([token for token in whole[0, len(prompt) :].tolist() if token not in ends])
    return json.dumps(answers)


def main():
    import torch
    import transformers
    from transformers import AutoModelForCausalLM, AutoTokenizer

    def run(source, ids, **options):
        model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        ids = torch.tensor(ids)[None]
        new = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=32, do_sample=False, **options)
        return model(ids).logits[0].detach().numpy(), new[0, ids.shape[1] :].numpy()

    values = {}
    for variant in VARIANTS:
        with tempfile.TemporaryDirectory() as folder:
            logits, tokens = run(write_checkpoint(Path(folder), variant), IDS, eos_token_id=None)
        values |= {f"{variant}_logits": logits[::POSITION_STEP], f"{variant}_tokens": tokens}
    with tempfile.TemporaryDirectory() as folder:
        source = write_checkpoint(Path(folder), "tied")
        values["penalized_tokens"] = run(source, IDS[:20], eos_token_id=None, repetition_penalty=1.5)[1]
    values["generated_with_settings"] = generated_with_settings()
    values |= other_families() | sentence_models()
    values["gpt2_logits"] = run(GPT2, IDS[:20] * 500)[0][:, ::VOCABULARY_STEP]
    classify = transformers.pipeline("text-classification", DEFAULT_CLASSIFIER, top_k=None)
    values["classified"] = json.dumps(classify(TEXTS))
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    ids = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    logits, tokens = run(DEFAULT_MODEL, ids)
    values |= {"hub_ids": ids, "hub_logits": logits[:, ::VOCABULARY_STEP], "hub_tokens": tokens}
    np.savez_compressed(PATH, **values, hub_text=tokenizer.decode(tokens, skip_special_tokens=True))


if __name__ == "__main__":
    main()
