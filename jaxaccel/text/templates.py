"""Running a chat template, which is a program that came with a model, in the process of `template_process.py`."""

import atexit
import contextlib
import json
import os
import pickle
import subprocess
import sys
import threading
from typing import Any

from jaxaccel.display.terminal import printable
from jaxaccel.text import template_process


class _Renderer:
    """One process serves every model, and is replaced if it ends."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: Any = None
        self._is_ready = False

    def start(self) -> None:
        """Starts the process if there is none, and does not wait for it. A failure is left for `render` to raise."""
        with self._lock, contextlib.suppress(OSError):
            self._start()

    def render(self, tokenizer: Any, messages: str, options: dict[str, Any]) -> Any:
        """Returns `tokenizer.apply_chat_template(json.loads(messages), **options)`, or raises `ValueError`.

        A tokenizer of None stands for one without a vocabulary, which can render but not tokenize.
        """
        request = pickle.dumps((tokenizer, messages, options))
        with self._lock:
            try:
                answer = self._exchange(request)
            except BaseException:  # After an interrupt, the next chat would get this one's answer.
                self.stop()
                raise
        if "error" in answer:
            raise ValueError(f"the model's chat template {printable(answer['error'])}")
        return answer["prompt"]

    def stop(self) -> None:
        process = self._process
        self._process = None
        if process is not None:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()

    def forget(self) -> None:
        """Leaves the process to the parent of a fork."""
        self._lock = threading.Lock()
        self._process = None

    def _start(self) -> None:
        if self._process is not None and self._process.poll() is None:
            return
        self.stop()
        self._is_ready = False
        search_path = os.pathsep.join(str(folder) for folder in sys.path if os.path.isabs(folder))
        self._process = subprocess.Popen(
            [sys.executable, "-P", template_process.__file__],
            cwd=os.path.dirname(template_process.__file__),  # Ours may be a model's folder that is gone.
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": search_path, "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C at a prompt is not meant for it. It ends when its input closes.
        )

    def _exchange(self, request: bytes) -> Any:
        self._start()
        process = self._process
        self._is_ready = self._is_ready or bool(process.stdout.readline())
        if not self._is_ready:
            raise OSError(f"chat templates run in a process of their own, and this one fails: {' '.join(process.args)}")
        process.stdin.write(request)
        process.stdin.flush()
        if line := process.stdout.readline():
            return json.loads(line)
        if process.wait() == template_process.TIMED_OUT:
            return {"error": f"runs for longer than the limit of {template_process.MAX_SECONDS} seconds"}
        return {"error": f"ended its process with status {process.returncode}"}


RENDERER = _Renderer()
atexit.register(RENDERER.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=RENDERER.forget)
