"""The `jaxaccel` command."""

import argparse
import contextlib
import dataclasses
import gc
import itertools
import json
import os
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jax
from rich.cells import cell_len

from jaxaccel.checkpoints.loading import write_packed
from jaxaccel.command import check
from jaxaccel.command.model_cache import packed_once
from jaxaccel.command.process import escape_what_stdout_lacks, is_terminal, stop_cleanly_on_signals, tell, write
from jaxaccel.command.program_cache import keeping_programs
from jaxaccel.command.tables import DEFAULT_COLUMN
from jaxaccel.command.texts import Text, batches, describe, read_prompt, read_texts
from jaxaccel.display.table import Table
from jaxaccel.display.terminal import JaxaccelWarning, printable, printable_prose
from jaxaccel.display.units import format_bytes, parse_bytes
from jaxaccel.pipeline.settings import WEIGHTS
from jaxaccel.pipeline.without_kernels import lacks_kernels
from jaxaccel.runtime.config import PLACEMENTS, Runtime
from jaxaccel.runtime.devices import devices
from jaxaccel.runtime.executor import Executor
from jaxaccel.text.classification import Label, TextClassifier, text_classification
from jaxaccel.text.generation import text_generation
from jaxaccel.text.sampling import Sampling
from jaxaccel.text.templates import RENDERER

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_SAMPLING = dict.fromkeys(("temperature", "top_p", "min_p", "repetition_penalty"), float) | {"top_k": int, "seed": int}
_AUTO = "auto keeps the types of a GGUF file, and packs other models safely"
_MODEL = "a Hub name, for GGUF with a tag as in OWNER/REPOSITORY:Q4_K_M; a folder; or a .gguf file"
_DEFAULT = "(default: %(default)s)"


class _Parser(argparse.ArgumentParser):
    def print_help(self, file: object = None) -> None:
        write(self.format_help())

    def error(self, message: str) -> NoReturn:
        super().error(printable(message))  # It may quote the name of a file that the shell matched.


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jaxaccel", description="Run models on packed weights.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    runs = _generate, _classify, _quantize, _devices
    generate, classify, quantize, show_devices = (_command(commands, run) for run in runs)
    for command, model in ((generate, DEFAULT_MODEL), (classify, DEFAULT_CLASSIFIER)):
        command.add_argument("-m", "--model", default=model, help=f"{_MODEL} {_DEFAULT}")
        command.add_argument("--device", default="auto", help=f"cpu, cuda:N, tpu:N or metal {_DEFAULT}")
    for command in (generate, classify, quantize):
        command.add_argument("--weights", default="auto", choices=WEIGHTS, help=f"{_AUTO} {_DEFAULT}")

    generate.usage = "%(prog)s [options] PROMPT"  # Further words are taken only to say what to do with them.
    generate.add_argument(
        "prompt", nargs="+", metavar="PROMPT", help="one argument, so in quotes; - for standard input"
    )
    generate.add_argument("--system", metavar="TEXT", help="a system message before the prompt")
    generate.add_argument("--max-new-tokens", type=int, metavar="N", help="(default: 256, or as many as fit)")
    generate.add_argument("--max-seq-len", type=int, default=2048, metavar="N", help=_DEFAULT)
    generate.add_argument("--raw", action="store_true", help="continue the text as it is, without the chat template")
    generate.add_argument("--stop", action="append", metavar="TEXT", help="stop at this text; may be repeated")
    generate.add_argument("--placement", default="device", choices=PLACEMENTS, help=f"of the layers {_DEFAULT}")
    sampling = generate.add_argument_group("sampling", "Without these, decoding is greedy, with the model's penalties.")
    for name, kind in _SAMPLING.items():
        sampling.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar="N")

    classify.add_argument("texts", nargs="*", metavar="TEXT")
    classify.add_argument("--file", help="UTF-8 with one text per line, or CSV or TSV; - for standard input")
    quantize.add_argument("--calibration", metavar="FILE", help="typical text to round against, as for classify --file")
    for command in (classify, quantize):
        command.add_argument("--column", metavar="NAME", help=f"of a CSV or TSV file (default: {DEFAULT_COLUMN})")
        command.add_argument("--no-header", action="store_true", help="the table has none, so --column counts from 1")
        command.add_argument("--lines", action="store_true", help="take each line as a text, even in a table")
    classify.add_argument("--json", action="store_true", help="write JSON Lines with every label, and no table")
    classify.add_argument("--truncate", action="store_true", help="cut texts that are too long for the model")

    quantize.add_argument("model", metavar="MODEL", help=_MODEL)
    quantize.add_argument("out", metavar="OUT", type=Path, help="a folder that is new or empty")
    quantize.add_argument("--max-bytes", metavar="SIZE", help="choose the best formats within this, such as 100MB")

    show_devices.add_argument("--check", action="store_true", help="check and time every GPU or TPU kernel against XLA")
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
    if args.system is not None and args.raw:
        raise ValueError("--system goes through the chat template, and --raw leaves that out")
    sampling = {name: getattr(args, name) for name in _SAMPLING}
    runtime = Runtime(args.device, placement=args.placement)
    # A mistake is named before the model is loaded.
    Sampling(**sampling)
    device = Executor(runtime).device
    if text == "-":
        text = read_prompt()
    if not args.raw:
        RENDERER.start()  # It gets ready on another core, while this one imports the tokenizer's library.
    stays_in_float = args.weights == "auto" and lacks_kernels(device)
    model, weights = (args.model, args.weights) if stays_in_float else packed_once(args.model, args.weights)
    generate = text_generation(model, weights, args.max_seq_len, runtime=runtime, progress=True)
    system = [] if args.system is None else [{"role": "system", "content": args.system}]
    is_chat = system or (generate.tokenizer.chat_template and not args.raw)
    prompt = [*system, {"role": "user", "content": text}] if is_chat else text
    stream = generate.stream(prompt, args.max_new_tokens, stop=args.stop or (), **sampling)
    start = time.perf_counter()
    first = None
    for piece in stream:
        first = first or (time.perf_counter(), len(stream.tokens))
        write(printable_prose(piece) if is_terminal(sys.stdout) else piece)
    write("\n")
    facts = [f"{len(stream.tokens)} tokens"]
    if first:
        facts.append(f"the first after {first[0] - start:.1f} s")
        if later := len(stream.tokens) - first[1]:
            facts.append(f"then {later / (time.perf_counter() - first[0]):.1f} tokens/s with compiling")
    formats = sorted({weight.format for weight in generate.report.weights if len(weight.shape) > 1})
    size = format_bytes(generate.report.bytes_after)
    tell(f"{', '.join(facts)}; weights: {size} ({', '.join(formats)})")


def _classify(args: argparse.Namespace) -> None:
    """Label texts."""
    if bool(args.texts) == (args.file is not None):
        raise ValueError("give either texts or --file")
    from_file = _texts_of(args.file, "--file", args)
    pending = iter([list(enumerate(args.texts, 1))]) if from_file is None else batches(from_file)
    first = next(pending)  # A mistake in the file's start is named before the model is loaded.
    runtime = Runtime(args.device)
    classify = text_classification(args.model, args.weights, runtime=runtime, progress=is_terminal(sys.stderr))
    # The header is as wide as any label, so that the rows of all batches line up.
    columns = "label".ljust(max(cell_len(printable(label)) for label in classify.labels)), "score", "text"
    for batch in itertools.chain([first], pending):
        results = _label_batch(classify, batch, args)
        if args.json:
            write("".join(_json_line(text, labels) for text, labels in results))
        else:
            rows = [(best.label, f"{best.score:.4f}", text) for text, (best, *_) in results]
            table = Table(args.model, columns, rows, numbers=(1,), max_rows=len(rows))
            write(table.text(heading=batch is first) + "\n")


def _texts_of(file: str | None, option: str, args: argparse.Namespace) -> Iterator[Text] | None:
    """Returns the texts of the file that `option` named, or None if it was not given."""
    is_table = args.column is not None or args.no_header
    if (file is None and (is_table or args.lines)) or (is_table and args.lines):
        raise ValueError(f"--column and --no-header are for a {option} that is a table, and --lines is for any other")
    return None if file is None else read_texts(file, args.column, has_header=not args.no_header, as_lines=args.lines)


def _label_batch(
    classify: TextClassifier, batch: Sequence[Text], args: argparse.Namespace
) -> list[tuple[str, list[Label]]]:
    """Returns each text with its labels. An error names the line of the file, and not the place in the batch."""
    texts = [text for _, text in batch]
    try:
        return list(zip(texts, classify(texts, truncate=args.truncate), strict=True))
    except ValueError as error:
        about_one = re.fullmatch(r"text (\d+) (.*)", str(error))
        if args.file is None or about_one is None:
            raise
        line, _ = batch[int(about_one[1]) - 1]
        raise ValueError(f"{describe(args.file)}: the text on line {line} {about_one[2]}") from None


def _json_line(text: str, labels: Sequence[Label]) -> str:
    scores: dict[str, float] = {}
    for label in labels:
        scores.setdefault(label.label, label.score)  # A model may give several classes one name. The best counts.
    return json.dumps({"text": text, **dataclasses.asdict(labels[0]), "scores": scores}) + "\n"


def _quantize(args: argparse.Namespace) -> None:
    """Write a packed folder that generate and classify open directly."""
    max_bytes = None if args.max_bytes is None else parse_bytes(args.max_bytes)
    texts = _texts_of(args.calibration, "--calibration file", args)
    calibration = None if texts is None else [text for _, text in texts]
    if calibration is not None and not any(text.strip() for text in calibration):
        raise ValueError(f"{describe(args.calibration)} has no text, so calibration has no examples")
    report = write_packed(args.model, args.out, args.weights, calibration=calibration, max_bytes=max_bytes)
    report.warn()
    sizes = f"{format_bytes(report.bytes_before)} -> {format_bytes(report.bytes_after)}"
    error = f"; error of the logits on held-out text: {report.output_error:.2%}" if report.held_out else ""
    write(f"{printable(str(args.out))}: {sizes}{error}\n")


def _devices(args: argparse.Namespace) -> None:
    """Show what each device can do."""
    write(f"{devices()}\n")
    if not args.check:
        return
    faults = 0
    for device, chip in check.accelerators():
        findings = check.check(device, chip)
        write(f"\n{check.report(device, chip, findings)}\n")
        faults += check.faults(findings)
    if faults:
        raise ValueError(f"{faults} of the calls were wrong or did not run; by default, such calls take the XLA path")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status.

    Args:
      argv: the arguments. Without them the process is ours, so we also take its signals and JAX's cache of programs.
    """
    is_own_process = argv is None
    if is_own_process:
        stop_cleanly_on_signals()
        gc.freeze()  # The modules that are imported by now would else be searched for garbage again and again.
    escape_what_stdout_lacks()
    # transformers would say that it cannot run models without PyTorch, and we only need its tokenizers.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    try:
        args = _parser().parse_args(argv)
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: tell(f"jaxaccel: warning: {message}")
            with keeping_programs() if is_own_process else contextlib.nullcontext():
                args.run(args)
    except BrokenPipeError:
        return 1
    except (ValueError, OSError, ImportError, FloatingPointError, JaxaccelWarning, jax.errors.JaxRuntimeError) as error:
        tell(f"jaxaccel: error: {error}")
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
