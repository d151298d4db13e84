"""Tokens that end a text or a turn whether or not a checkpoint says so. They are those that llama.cpp knows."""

from collections.abc import Collection

_ENDS = {
    *("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
    *("<|im_end|>", "<|ifm|im_end|>", "<|end|>", "<end_of_turn>", "<end_of_utterance>", "<turn|>", "[e~["),
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<EOT>", "_<EOT>", "[EOT]"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>"),
}
CODE_ENDS = {
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>", "<|plamo:file_separator|>"),
}
"""By role, the tokens with which a model of code pads, or begins another repository or file."""


def end_texts(vocabulary: Collection[str]) -> set[str]:
    """Returns the tokens of `vocabulary` that end a text or a turn."""
    found = _ENDS.intersection(vocabulary)
    if found & {"<|call|>", "<|calls|>"} and found & {"<|return|>", "<|flush|>"}:
        found.discard("<|end|>")  # There it ends one channel of an answer.
    if "<|tool_response>" in found or found >= {"<eos>", "<end_of_turn>"}:
        found.discard("</s>")  # For Gemma it is the HTML tag, though llama.cpp knows that only of Gemma 4.
    return found
