"""Writes `data/transformers.npz`, so that the tests need no PyTorch. With PyTorch: `python -m tests.make_reference`."""

import tempfile
from pathlib import Path

import numpy as np

from jaxaccel.cli import DEFAULT_MODEL
from tests.tiny_llama import IDS, VARIANTS, write_checkpoint

PATH = Path(__file__).parent / "data" / "transformers.npz"
CHAT = [{"role": "user", "content": "Why is the sky blue?"}]
# Every so many positions of the small models, and tokens of the real model's vocabulary, are kept.
POSITION_STEP, VOCABULARY_STEP = 13, 211


def main():
    import torch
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
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    ids = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    logits, tokens = run(DEFAULT_MODEL, ids)
    values |= {"hub_ids": ids, "hub_logits": logits[:, ::VOCABULARY_STEP], "hub_tokens": tokens}
    np.savez_compressed(PATH, **values, hub_text=tokenizer.decode(tokens, skip_special_tokens=True))


if __name__ == "__main__":
    main()
