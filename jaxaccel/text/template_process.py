"""A process that renders chat templates under limits, so that the system ends one that would never end by itself.

It is run as a script and imports nothing of jaxaccel, so that it starts without JAX. Requests arrive pickled on
standard input. Each answer is one line of JSON, which is safe to read whatever the template did.
"""

import contextlib
import faulthandler
import json
import os
import pickle
import sys
from collections.abc import Iterator
from typing import Any

MAX_SECONDS = 5
MAX_BYTES = 256 << 20
MAX_ADDED_CHARACTERS = 1 << 20
TIMED_OUT = 1
"""The exit status that `faulthandler` gives."""


@contextlib.contextmanager
def _limited() -> Iterator[None]:
    """Ends the process after `MAX_SECONDS`, and on Linux lets it grow by no more than `MAX_BYTES`."""
    with contextlib.ExitStack() as stack:
        # Its timer is a native thread, so it also ends a single long operation such as a huge power.
        faulthandler.dump_traceback_later(MAX_SECONDS, exit=True)
        stack.callback(faulthandler.cancel_dump_traceback_later)
        if sys.platform == "linux":
            import resource

            with open("/proc/self/statm") as sizes:
                limit = int(sizes.read().split()[0]) * resource.getpagesize() + MAX_BYTES
            soft, hard = resource.getrlimit(resource.RLIMIT_AS)
            if soft == resource.RLIM_INFINITY or limit < soft:
                resource.setrlimit(resource.RLIMIT_AS, (limit, hard))
                stack.callback(resource.setrlimit, resource.RLIMIT_AS, (soft, hard))
        yield


def _answer(tokenizer: Any, messages: str, options: dict[str, Any]) -> dict[str, Any]:
    try:
        prompt = tokenizer.apply_chat_template(json.loads(messages), **options)
    except MemoryError:
        return {"error": f"needs more memory than the limit of {MAX_BYTES >> 20} MiB"}
    except Exception as error:  # A template is a program, and may raise anything.
        return {"error": f"refuses these messages: {error!s:.500}"}
    if len(prompt) > len(messages) + MAX_ADDED_CHARACTERS:
        return {"error": f"adds more than the limit of {MAX_ADDED_CHARACTERS:,} characters to the messages"}
    return {"prompt": prompt}


def _serve() -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # What a library prints must not pass for an answer.
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers would take seconds to import it.
    from transformers import PreTrainedTokenizerBase

    without_vocabulary = PreTrainedTokenizerBase()
    print(json.dumps({}), file=answers, flush=True)  # It is ready.
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        tokenizer, messages, options = pickle.load(sys.stdin.buffer)
        with _limited():
            answer = _answer(without_vocabulary if tokenizer is None else tokenizer, messages, options)
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    _serve()
