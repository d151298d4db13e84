"""The `jaxaccel` command."""

import argparse
import dataclasses
import io
import json
import os
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax

from jaxaccel.checkpoints.loading import packed_once, write_packed
from jaxaccel.display.table import Table, printable
from jaxaccel.display.units import format_bytes
from jaxaccel.formats.cache import cache_folder
from jaxaccel.pipeline.settings import WEIGHTS
from jaxaccel.runtime.config import PLACEMENTS, Executor, Runtime
from jaxaccel.runtime.devices import devices
from jaxaccel.text.classification import text_classification
from jaxaccel.text.generation import text_generation
from jaxaccel.text.sampling import Sampling

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_SAMPLING = {"temperature": float, "top_k": int, "top_p": float, "repetition_penalty": float, "seed": int}
_AUTO = "auto keeps the types of a GGUF file, and packs other models safely"
_DEFAULT = "(default: %(default)s)"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jaxaccel", description="Run models on packed weights.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    generate, classify, quantize, _ = (_command(commands, run) for run in (_generate, _classify, _quantize, _devices))
    for command, model in ((generate, DEFAULT_MODEL), (classify, DEFAULT_CLASSIFIER)):
        command.add_argument("-m", "--model", default=model, help=f"a Hub name, a folder or a .gguf file {_DEFAULT}")
        command.add_argument("--device", default="auto", help=f"cpu, cuda:N, tpu:N or metal {_DEFAULT}")
    for command in (generate, classify, quantize):
        command.add_argument("--weights", default="auto", choices=WEIGHTS, help=f"{_AUTO} {_DEFAULT}")

    generate.usage = "%(prog)s [options] PROMPT"  # Further words are taken only to say what to do with them.
    generate.add_argument("prompt", nargs="+", metavar="PROMPT", help="one argument, so in quotes")
    generate.add_argument("--max-new-tokens", type=int, metavar="N", help="(default: 256, or as many as fit)")
    generate.add_argument("--max-seq-len", type=int, default=2048, metavar="N", help=_DEFAULT)
    generate.add_argument("--raw", action="store_true", help="continue the text as it is, without the chat template")
    generate.add_argument("--stop", action="append", metavar="TEXT", help="stop at this text; may be repeated")
    generate.add_argument("--placement", default="device", choices=PLACEMENTS, help=f"of the layers {_DEFAULT}")
    sampling = generate.add_argument_group("sampling", "Without these, each token is the likeliest.")
    for name, kind in _SAMPLING.items():
        sampling.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar="N")

    classify.add_argument("texts", nargs="*", metavar="TEXT")
    classify.add_argument("--file", help="a UTF-8 file with one text per line, or - for standard input")
    classify.add_argument("--json", action="store_true", help="write JSON Lines with every label, and no table")
    classify.add_argument("--truncate", action="store_true", help="cut texts that are too long for the model")

    quantize.add_argument("model", metavar="MODEL", help="a Hub name, a folder or a .gguf file")
    quantize.add_argument("out", metavar="OUT", type=Path, help="a folder that is new or empty")
    return parser


def _command(commands: Any, run: Callable[[argparse.Namespace], None]) -> argparse.ArgumentParser:
    command: argparse.ArgumentParser = commands.add_parser(run.__name__[1:], help=run.__doc__, description=run.__doc__)
    command.set_defaults(run=run)
    return command


def _generate(args: argparse.Namespace) -> None:
    """Answer a prompt."""
    text, *more = args.prompt
    if more or (text.lower().endswith(".gguf") and os.path.exists(text)):
        raise ValueError('give one prompt, in quotes, and any model by its option: generate "PROMPT" --model MODEL')
    sampling = {name: getattr(args, name) for name in _SAMPLING}
    runtime = Runtime(args.device, placement=args.placement)
    Sampling(**sampling), Executor(runtime)  # A mistake is named before the model is loaded.
    model, weights = packed_once(args.model, args.weights)
    generate = text_generation(model, weights, args.max_seq_len, runtime=runtime, progress=True)
    chat = generate.tokenizer.chat_template and not args.raw
    prompt = [{"role": "user", "content": text}] if chat else text
    stream = generate.stream(prompt, args.max_new_tokens, stop=args.stop or (), **sampling)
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
            facts.append(f"then {later / (time.perf_counter() - first[0]):.1f} tokens/s with compiling")
    formats = sorted({weight.format for weight in generate.report.weights if len(weight.shape) > 1})
    size = format_bytes(generate.report.bytes_after)
    print(f"{', '.join(facts)}; weights: {size} ({', '.join(formats)})", file=sys.stderr)


def _classify(args: argparse.Namespace) -> None:
    """Label texts."""
    if bool(args.texts) == (args.file is not None):
        raise ValueError("give either texts or --file")
    texts = args.texts or _lines(args.file)
    classify = text_classification(args.model, args.weights, runtime=Runtime(args.device), progress=sys.stderr.isatty())
    results = list(zip(texts, classify(texts, truncate=args.truncate), strict=True))
    if args.json:
        for text, labels in results:
            scores = {label.label: label.score for label in labels}
            print(json.dumps({"text": text, **dataclasses.asdict(labels[0]), "scores": scores}))
    else:
        rows = [(best.label, f"{best.score:.4f}", text) for text, (best, *_) in results]
        print(Table(args.model, ("label", "score", "text"), rows, numbers=(1,), most_rows=len(rows)))


def _lines(name: str) -> list[str]:
    """An empty line before the last text is a text too, so that results and lines have the same numbers."""
    try:
        text = (sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} is not UTF-8: {error.reason} at byte {error.start}") from None
    if "\0" in text:
        raise ValueError(f"{name} is not UTF-8 text: it holds zero bytes, as UTF-16 does")
    return [line.removesuffix("\n") for line in io.StringIO(text.rstrip(), newline=None)]


def _quantize(args: argparse.Namespace) -> None:
    """Write a packed folder that generate and classify open directly."""
    report = write_packed(args.model, args.out, args.weights)
    report.warn(stacklevel=1)
    print(f"{args.out}: {format_bytes(report.bytes_before)} -> {format_bytes(report.bytes_after)}")


def _devices(args: argparse.Namespace) -> None:
    """Show what each device can do."""
    print(devices())


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    # transformers would say that it cannot run models without PyTorch, and we only need its tokenizers.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    if jax.config.jax_compilation_cache_dir is None and argv is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("programs")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"jaxaccel: warning: {message}", file=sys.stderr)
            args.run(args)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails too
        return 1
    except (ValueError, OSError, ImportError, FloatingPointError, jax.errors.JaxRuntimeError) as error:
        print(f"jaxaccel: error: {printable(' '.join(str(error).split()))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
