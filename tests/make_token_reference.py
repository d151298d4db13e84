"""Small seeded vocabularies, and what llama.cpp makes of seeded texts with them.

With llama-cpp-python installed, `python -m tests.make_token_reference` writes the checksums again.
"""

import functools
import itertools
import json
import random
import tempfile
import zlib
from pathlib import Path

import gguf

from jaxaccel.checkpoints.pre_tokenizers import PRE_TOKENIZERS

PATH = Path(__file__).parent / "data" / "llama_cpp_tokens.json"
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
# No change of case beside a letter beyond ASCII, no decomposed letter and no space beyond ASCII: for those we follow
# the models' own tokenizers, and llama.cpp does not.
FRAGMENTS = [
    *("the", " The", "camelCase", "myHTTPServer", " zebra", "it's", " WE'LL", "'re", "caf\xe9", "\u043c\u0438\u0440"),
    *("\u4f60\u597d", "\u3072\u30ab", "\ud55c\uae00", "\u0915\u093f", "\u10d0\u10d1", "\N{LLAMA}", "\u20ac"),
    *("1", "23", "4567", "12345678", "\xbd", "\u0663", ".", "...", ",", "/", "!?", "$", "+=", "`", "_", "(", "\u3002"),
    *(" ", " ", " ", "  ", " " * 7, "\t", "\n", "\n\n", "\r\n", "<s>", "<|end|>", "<|endoftext|>", "<b>"),
]
ADDED = {"<unk>": 2, "<s>": 3, "</s>": 3, "<|end|>": 3, "<|endoftext|>": 3, "<b>": 4}
SENTENCE_PIECES = ("llama", "gemma3", "phi3")


@functools.cache
def texts():
    choices = random.Random(0).choices
    return ["".join(choices(FRAGMENTS, k=20)) for _ in range(100)]


def _merges(sequences):
    """Returns every pair of neighbours and some triples, in a seeded order. They cross words, so that cuts show."""
    pairs = sorted({pair for sequence in sequences for pair in itertools.pairwise(sequence)})
    triples = sorted({(text[at : at + 2], text[at + 2]) for text in sequences for at in range(0, len(text) - 2, 5)})
    shuffle = random.Random(1).shuffle
    shuffle(pairs)
    shuffle(triples)
    return pairs + triples


@functools.cache
def _byte_pairs():
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    letters = {byte: chr(byte) for byte in visible} | {byte: chr(256 + index) for index, byte in enumerate(hidden)}
    merges = _merges(["".join(map(letters.get, text.encode())) for text in texts()])
    unreachable = letters[32] + "zebra"
    tokens = list(dict.fromkeys([*ADDED, *letters.values(), *map("".join, merges), unreachable]))
    kinds = [ADDED.get(token, 1) for token in tokens]
    return {"model": "gpt2", "tokens": tokens, "token_type": kinds, "merges": list(map(" ".join, merges))}


def _sentence_pieces(name):
    kinds = ADDED | {f"<0x{byte:02X}>": 6 for byte in range(256)}
    scores = dict.fromkeys(kinds, 0.0)
    if name == "gemma3":
        kinds |= dict.fromkeys(("\n", "\n\n", "\n\n\n", "  ", "   ", "    "), 4)
    else:  # As in Llama 2, all runs of spaces have one score.
        scores |= {SPACE * length: -1e9 for length in range(2, 6)}
    # What has no piece falls back to bytes.
    plain = [piece for text in texts() for piece in text.replace(" ", SPACE).split("\N{LLAMA}")]
    for rank, piece in enumerate([*sorted(set("".join(plain))), *map("".join, _merges(plain))]):
        scores.setdefault(piece, -float(rank))
    tokens = list(kinds | scores)
    return {
        "model": "llama",
        "tokens": tokens,
        "token_type": [kinds.get(token, 1) for token in tokens],
        "scores": [scores.get(token, -1000.0) for token in tokens],
        "add_space_prefix": name != "gemma3",
    }


def metadata(name):
    """Returns the settings of a file with this pre-tokenizer, or with the SentencePiece of this architecture."""
    own = _sentence_pieces(name) if name in SENTENCE_PIECES else _byte_pairs() | {"pre": name}
    own |= {"bos_token_id": 1, "eos_token_id": 2}
    general = {"general.architecture": name if name in SENTENCE_PIECES else "llama", "general.name": name}
    return general | {f"tokenizer.ggml.{key}": value for key, value in own.items()}


def checksum(ids):
    return zlib.crc32(json.dumps(ids).encode())


def llama_cpp_ids(settings, prompts):
    """Returns llama.cpp's ids for each prompt, from a file that has these settings and no tensors."""
    import llama_cpp

    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/vocabulary.gguf"
        writer = gguf.GGUFWriter(path, settings["general.architecture"])
        for key, value in settings.items():
            if key != "general.architecture":
                kind = gguf.GGUFValueType.UINT32 if key.endswith("_id") else gguf.GGUFValueType.get_type(value)
                writer.add_key_value(key, value, kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        options = llama_cpp.llama_model_default_params()
        options.vocab_only = True
        model = llama_cpp._internals.LlamaModel(path_model=path, params=options, verbose=False)
        return [model.tokenize(prompt.encode(), add_bos=True, special=True) for prompt in prompts]


if __name__ == "__main__":
    names = (*PRE_TOKENIZERS, *SENTENCE_PIECES)
    checksums = {name: checksum(llama_cpp_ids(metadata(name), texts())) for name in names}
    PATH.write_text(json.dumps(checksums, indent=1) + "\n")
