"""Pretrained encoders in users' own code: plain `jit`, jaxaccel, and the int8 of OpenVINO and ONNX Runtime.

The peers run if torch, onnx, openvino, nncf and onnxruntime are installed, and for ResNets timm. Errors are those of
the last hidden states or logits, against plain `jit`, on other inputs than anyone calibrated on.
"""

import dataclasses
import functools
import importlib.util
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import transformers
from sklearn.datasets import load_sample_images

import jaxaccel as ja
from benchmarks import harness, pretrained, vision
from jaxaccel.pipeline.report import output_error

Inputs = tuple[np.ndarray, ...]
CALIBRATION_INPUTS = 16
PEERS = ("torch", "onnx", "openvino", "nncf", "onnxruntime")


def crops(name: str, text: str, count: int) -> Inputs:
    rng = np.random.default_rng(0)
    photographs = load_sample_images().images
    corners = [(number % 2, rng.integers(200), rng.integers(400)) for number in range(count)]
    images = np.stack([photographs[which][top : top + 224, left : left + 224] for which, top, left in corners])
    return ((images.transpose(0, 3, 1, 2) / 127.5 - 1).astype(np.float32, order="C"),)


def passages(length: int, name: str, text: str, count: int) -> Inputs:
    pieces = [text[number * 5000 : (number + 1) * 5000] for number in range(count)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(pieces, max_length=length, truncation=True, padding="max_length", return_tensors="np")
    return tokens["input_ids"].astype(np.int32), tokens["attention_mask"].astype(np.int32)


def sounds(name: str, text: str, count: int) -> Inputs:
    """No speech: gliding tones with overtones, in noise."""
    rng = np.random.default_rng(0)
    seconds = np.arange(480_000) / 16_000
    pitches = (rng.uniform(90, 250) * (1 + 0.2 * np.sin(rng.uniform(2, 9) * seconds)) for _ in range(count))
    tones = [sum(np.sin(2 * np.pi * n * pitch.cumsum() / 16_000) / n for n in range(1, 6)) for pitch in pitches]
    waves = [0.1 * tone * np.abs(np.sin(7 * seconds)) + rng.normal(0, 0.003, len(tone)) for tone in tones]
    return (np.stack(transformers.WhisperFeatureExtractor()(waves, sampling_rate=16_000)["input_features"]),)


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    write: Callable[[str], pretrained.Model]
    make_inputs: Callable[[str, str, int], Inputs]


BERT = "google-bert/bert-base-uncased"
CASES = {
    "vit": Case("google/vit-base-patch16-224", pretrained.vit_in_linen, crops),
    "bert128": Case(BERT, pretrained.bert_in_nnx, functools.partial(passages, 128)),
    "bert512": Case(BERT, pretrained.bert_in_nnx, functools.partial(passages, 512)),
    "minilm": Case(
        "sentence-transformers/all-MiniLM-L6-v2", pretrained.minilm_in_equinox, functools.partial(passages, 128)
    ),
    "whisper": Case("openai/whisper-tiny", pretrained.whisper_in_jax, sounds),
    **{
        f"resnet{depth}_{layout.lower()}": Case(
            f"timm/resnet{depth}.a1_in1k", functools.partial(vision.resnet, layout), crops
        )
        for depth in (18, 50)
        for layout in ("NHWC", "NCHW")
    },
}


def export_for_peers(case: Case, calibration: list[Inputs], path: Path) -> None:
    """Writes the model in ONNX Runtime's int8 and in OpenVINO's, beside `path`."""
    import nncf
    import openvino
    import torch
    from onnxruntime.quantization import quantize_dynamic

    is_convolutional = case.name.startswith("timm/")
    if is_convolutional:
        import timm

        model = timm.create_model(case.name.removeprefix("timm/"), pretrained=True)
    else:
        model = transformers.AutoModel.from_pretrained(case.name)

    class HiddenStates(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model.encoder if model.config.is_encoder_decoder else model

        def forward(self, *inputs: Any) -> Any:
            return self.model(*inputs).last_hidden_state

    names = [f"input{number}" for number in range(len(calibration[0]))]
    example = tuple(torch.from_numpy(np.concatenate([x, x])) for x in calibration[0])
    floats = path.with_suffix(".float.onnx")
    axes = {name: {0: "batch"} for name in names}
    module = model if is_convolutional else HiddenStates()
    torch.onnx.export(module.eval(), example, floats, input_names=names, dynamic_axes=axes, dynamo=False)
    quantize_dynamic(floats, path.with_suffix(".onnx"), op_types_to_quantize=["MatMul"], per_channel=True)
    data = nncf.Dataset([dict(zip(names, inputs, strict=True)) for inputs in calibration])
    quantized = nncf.quantize(
        openvino.convert_model(floats), data, model_type=None if is_convolutional else nncf.ModelType.TRANSFORMER
    )
    openvino.save_model(quantized, path.with_suffix(".xml"), compress_to_fp16=False)
    floats.unlink()


def peers(path: Path, inputs: Inputs) -> dict[str, Callable[[], Any]]:
    import onnxruntime
    import openvino

    onnxruntime.disable_telemetry_events()
    named = {f"input{number}": x for number, x in enumerate(inputs)}
    core = openvino.Core()
    model = core.read_model(path.with_suffix(".xml"))
    model.reshape({name: x.shape for name, x in named.items()})
    compiled = core.compile_model(model, "CPU", {"INFERENCE_NUM_THREADS": harness.cores()})
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = harness.cores()
    session = onnxruntime.InferenceSession(path.with_suffix(".onnx"), options, providers=["CPUExecutionProvider"])
    return {"OpenVINO": lambda: compiled(named)[0], "ONNX Runtime": lambda: session.run(None, named)[0]}


def seconds(run: Callable[[], Any]) -> float:
    time.sleep(0.05)  # for the threads of the last candidate to stop spinning
    start = time.perf_counter()
    jax.block_until_ready(run())
    return time.perf_counter() - start


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("text", type=Path, help="120 kB or more of English")
    parser.add_argument("folder", type=Path, help="where the peers' models are kept")
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--weights", nargs="+", default=["int8_channel", "int8"])
    parser.add_argument("--unfused", action="store_true", help="also run with fuse=False")
    args = parser.parse_args()
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # OpenVINO and NNCF then send nothing.
    has_peers = all(map(importlib.util.find_spec, PEERS))
    args.folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for key in args.models:
        case = CASES[key]
        path = args.folder / key.split("_")[0]
        every = case.make_inputs(case.name, args.text.read_text(), CALIBRATION_INPUTS + max(args.batches))
        calibration = [tuple(x[number : number + 1] for x in every) for number in range(CALIBRATION_INPUTS)]
        if has_peers and not path.with_suffix(".xml").exists():
            export_for_peers(case, calibration, path)
        fn, params = case.write(case.name)
        functions = {"jit": (jax.jit(fn), params)}
        for weights in args.weights:
            functions[weights] = ja.accelerate(fn, params, *calibration[0], weights=weights)
            if args.unfused:
                functions[f"{weights}, unfused"] = ja.accelerate(
                    fn, params, *calibration[0], weights=weights, fuse=False
                )
        for batch in args.batches:
            inputs = tuple(x[CALIBRATION_INPUTS:][:batch] for x in every)
            runs = {name: functools.partial(*pair, *inputs) for name, pair in functions.items()}
            runs |= peers(path, inputs) if has_peers else {}
            times = harness.medians_in_turn(
                {n: functools.partial(seconds, run) for n, run in runs.items()}, args.rounds
            )
            best = min(times[name] for name in runs.keys() - functions.keys()) if has_peers else None
            expected = runs["jit"]()
            for name, run in runs.items():
                row = {"model": key, "batch": batch, "run": name, "ms": 1e3 * times[name]}
                row |= {"against jit": times["jit"] / times[name], "error": output_error(run(), expected)}
                rows.append(row | ({"against the faster peer": best / times[name]} if best else {}))
                print(rows[-1], file=sys.stderr, flush=True)
    harness.report("Encoders", rows, args.json)


if __name__ == "__main__":
    main()
