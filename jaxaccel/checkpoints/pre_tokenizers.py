"""How byte-pair tokenizers cut a text into words, by the names that llama.cpp has for `tokenizer.ggml.pre`."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class PreTokenizer:
    """What a name stands for.

    Attributes:
      patterns: regular expressions. Each in turn cuts every piece into its matches and the text between them.
      ignore_merges: whether a word that is a token is taken whole, even if no merges lead to it.
      adds_bos: whether texts begin with the BOS token, where the file does not say.
      nfc: whether texts are put in Unicode's composed form, where the file does not say.
    """

    patterns: tuple[str, ...]
    ignore_merges: bool = False
    adds_bos: bool = False
    nfc: bool = False


_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_NUMBER = r"\p{N}+"
_NEWLINE = r"[\r\n]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _gpt4(digits: str) -> str:
    """Returns the pattern of GPT-4's tokenizer, with this one for digits."""
    return "|".join((_CONTRACTION, _BEFORE_WORD + r"\p{L}+", digits, r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES))


def _camel_case(digits: str, word_end: str = "") -> str:
    """Returns a pattern that also cuts before a capital within a word.

    As in the models' own tokenizers, that is any capital. llama.cpp tells the cases apart only in ASCII.
    """
    upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
    lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = (f"{_BEFORE_WORD}{upper}*{lower}+{word_end}", f"{_BEFORE_WORD}{upper}+{lower}*{word_end}")
    return "|".join((*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES))


# DeepSeek lists its letters with a case, and no Unicode category has just these.
_DEEPSEEK_LETTERS = (
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376\u0377"
    "\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556"
    "\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a"
    "\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f"
    "\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b"
    "\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_DEEPSEEK_PUNCTUATION = "!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002"
_DEEPSEEK_ASIAN = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK_LLM = (
    _NEWLINE,
    rf"\s?[{_DEEPSEEK_LETTERS}]+",
    rf"\s?[{_DEEPSEEK_PUNCTUATION}]+",
    r"\s+$",
    _DEEPSEEK_ASIAN,
    _NUMBER,
)
_DEEPSEEK_CODER = (_NEWLINE, r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_ASIAN, _DIGIT)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)
_GPT4O = _camel_case(_THREE_DIGITS, word_end=f"{_CONTRACTION}?")

_NAMES = {
    PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, _NUMBER, "[0-9]{3}")): "default",
    PreTokenizer((_GPT2,)): (
        "gpt-2 phi-2 a.x-4.0 exaone4 gigachat granite-docling jais jina-de jina-es jina-v1-en mellum modern-bert mpt "
        "olmo roberta-bpe trillion"
    ),
    PreTokenizer((_DIGIT, _GPT2)): "smollm codeshell command-r exaone mellum2 minerva-7b refact starcoder",
    PreTokenizer((_gpt4(_THREE_DIGITS),), ignore_merges=True, adds_bos=True): (
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 jina-v5-nano lfm2 midm-2.0"
    ),
    PreTokenizer((_gpt4(_THREE_DIGITS),)): "dbrx chatglm-bpe smaug-bpe",
    PreTokenizer((_gpt4(_THREE_DIGITS),), ignore_merges=True): "glm4 glm5",
    # Qwen's own tokenizer composes, though llama.cpp does not.
    PreTokenizer((_gpt4(_DIGIT),), nfc=True): "qwen2 deepseek-r1-qwen",
    PreTokenizer((_gpt4(_DIGIT),)): "stablelm2 domyn-edge f2llmv2 grok-2 hunyuan kormo megrez solar-open",
    PreTokenizer((_camel_case(_DIGIT),), ignore_merges=True, adds_bos=True): "tekken pixtral",
    PreTokenizer((_GPT4O,)): "gpt-4o kanana2 llama4 minimax-m2 talkie",
    PreTokenizer((_GPT4O,), ignore_merges=True): "inkling2",
    PreTokenizer(_DEEPSEEK_LLM): "deepseek-llm",
    PreTokenizer(_DEEPSEEK_CODER): "deepseek-coder",
    PreTokenizer(_DEEPSEEK_V3): "deepseek-v3 hunyuan-dense hy_v4 joyai-llm",
}
PRE_TOKENIZERS = {name: kind for kind, names in _NAMES.items() for name in names.split()}


def pre_tokenizer(name: str) -> PreTokenizer:
    """Returns the pre-tokenizer of this name.

    Raises:
      ValueError: if there is none.
    """
    if name not in PRE_TOKENIZERS:
        known = ", ".join(names.split()[0] for names in _NAMES.values())
        raise ValueError(f"it cuts words as {name!r:.80}, and the supported are {known} and their aliases")
    return PRE_TOKENIZERS[name]
