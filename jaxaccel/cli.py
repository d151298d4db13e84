"""The `jaxaccel` command."""

import argparse
import os
import sys
import time
import warnings
from collections.abc import Sequence

from jaxaccel.display.units import format_bytes
from jaxaccel.pipeline.settings import WEIGHTS
from jaxaccel.text.generation import text_generation

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jaxaccel", description="Run models on packed weights.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    generate = commands.add_parser("generate", help="answer a prompt", description="Answer a prompt, greedily.")
    generate.add_argument("prompt")
    generate.add_argument("--model", default=DEFAULT_MODEL, help="a Hub name or a folder (default: %(default)s)")
    generate.add_argument("--weights", default="auto", choices=WEIGHTS, help="(default: %(default)s)")
    generate.add_argument("--max-new-tokens", type=int, metavar="N", help="(default: 256, or as many as fit)")
    generate.add_argument("--max-seq-len", type=int, default=2048, metavar="N", help="(default: %(default)s)")
    generate.add_argument("--raw", action="store_true", help="continue the text as it is, without the chat template")
    generate.set_defaults(run=_generate)
    return parser


def _generate(args: argparse.Namespace) -> None:
    generate = text_generation(args.model, args.weights, args.max_seq_len, progress=True)
    chat = generate.tokenizer.chat_template and not args.raw
    stream = generate.stream([{"role": "user", "content": args.prompt}] if chat else args.prompt, args.max_new_tokens)
    start = time.perf_counter()
    first = None
    for piece in stream:
        first = first or (time.perf_counter(), len(stream.tokens))
        print(piece, end="", flush=True)
    print(flush=True)
    facts = [f"{len(stream.tokens)} tokens"]
    if first:
        facts.append(f"the first after {first[0] - start:.1f} s")
        if later := len(stream.tokens) - first[1]:
            facts.append(f"then {later / (time.perf_counter() - first[0]):.1f} tokens/s")
    print(f"{', '.join(facts)}; weights: {format_bytes(generate.report.bytes_after)} ({args.weights})", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    # transformers would say that it cannot run models without PyTorch, and we only need its tokenizers.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"jaxaccel: warning: {message}", file=sys.stderr)
            args.run(args)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails too
        return 1
    except (ValueError, OSError, ImportError, FloatingPointError) as error:
        print(f"jaxaccel: error: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
