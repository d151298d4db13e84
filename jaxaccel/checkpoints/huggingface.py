"""A folder that transformers saved."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from jaxaccel.checkpoints.bitnet import BitNet
from jaxaccel.checkpoints.config_fields import CONFIG, check_task
from jaxaccel.checkpoints.families import FAMILIES, POOLER, STACKED_EXPERTS
from jaxaccel.checkpoints.folder import Tensors, read_json, read_tokenizer
from jaxaccel.checkpoints.generation_config import read_generation
from jaxaccel.checkpoints.names import EXPERT, check_pieces, each_expert, is_in_layer_with_experts
from jaxaccel.checkpoints.sentence_transformers import MODULES, read_sentence_embedding
from jaxaccel.checkpoints.source import Checkpoint, require
from jaxaccel.display.terminal import printable
from jaxaccel.models.config import DecoderConfig

MAX_LABELS = 1 << 20


class HuggingFace(Checkpoint):
    """A decoder or an encoder in safetensors, with its `config.json`."""

    def __init__(self, folder: Path) -> None:
        self.path = folder
        settings = read_json(folder / "config.json")
        if not isinstance(kind := settings.get("model_type"), str) or kind not in FAMILIES:
            raise ValueError(f"the architecture {kind!r} is not supported; {', '.join(FAMILIES)} are")
        self._family = family = FAMILIES[kind]
        self._bitnet = BitNet.of(quantization) if (quantization := settings.pop("quantization_config", None)) else None
        self._tensors = Tensors(folder, family.prefix, settings.get("transformers_weights"))
        # transformers builds lists of these sizes.
        if isinstance(count := settings.get("num_hidden_layers"), int) and count > len(self._tensors):
            raise ValueError(f"{folder} lacks the tensors for num_hidden_layers={count}")
        if isinstance(count := settings.get("num_labels"), int) and count > MAX_LABELS:
            raise ValueError(f"{folder} claims {count:,} labels, and the limit is {MAX_LABELS:,}")
        try:
            CONFIG.check(settings)
            self.config = family.convert(require("transformers").CONFIG_MAPPING[kind].from_dict(dict(settings)))
            check_task(settings, generates=isinstance(self.config, DecoderConfig))
        except ImportError:
            raise
        except Exception as error:  # Its validators raise types of their own.
            reason = printable(" ".join(str(error).split()))
            raise ValueError(f"{folder / 'config.json'} cannot be used: {reason}") from error
        self._names = family.names
        spare = family.spare + ("weight_scale",) * bool(self._bitnet)
        if isinstance(self.config, DecoderConfig):
            self.config = dataclasses.replace(
                self.config, tied=self.config.tied and self._is_tied(), rounded_inputs=bool(self._bitnet)
            )
            self.end_tokens, self.decoding = read_generation(folder, settings, self.config.vocabulary)
            self._find_stacked_experts()
            spare += ("lm_head.weight",)
        elif self._bitnet:
            raise ValueError(f"{folder} is an encoder with a quantization_config, which is not supported")
        elif not any(name.startswith("classifier.") for name in self._tensors):
            if not (folder / MODULES).exists():
                raise ValueError(
                    f"{folder} holds no float classifier, and no {MODULES} of sentence-transformers; load a model that "
                    "was fine-tuned to classify texts or to embed them"
                )
            self.config = dataclasses.replace(self.config, sentence_embedding=read_sentence_embedding(folder))
            spare += POOLER
        self._names.check(folder, self.config, self._tensors, lambda name: name.endswith(spare))

    def _find_stacked_experts(self) -> None:
        for name in list(self._tensors):
            if name.endswith((STACKED_EXPERTS["up"], STACKED_EXPERTS["down"])):
                self._tensors.rename(name, f"{name}.weight")
                self._names = dataclasses.replace(self._names, experts=STACKED_EXPERTS)

    def _is_tied(self) -> bool:
        """Returns whether the tables are tied. As in transformers, one may go by either name, and two must be equal."""
        (table,), (head,) = (self._names.of(f"{module}/kernel") for module in ("embedding", "head"))
        if head in self._tensors and table not in self._tensors:
            self._tensors.rename(head, table)
        return head not in self._tensors or np.array_equal(self._tensors.read(head), self._tensors.read(table))

    def read(self, path: str, shape: tuple[int, ...]) -> list[Any]:
        """Returns one float array for each projection that the parameter joins."""
        is_product = path.startswith("layers/") and len(shape) > 1

        def one(name: str) -> np.ndarray:
            w = self._bitnet.read(self._tensors, name) if self._bitnet and is_product else self._tensors.read(name)
            if path.endswith("norm/scale") and self._family.norm_offset:
                return w.astype(np.float32) + self._family.norm_offset
            return w.T if is_product and self._family.transposed else w

        def stacked(pattern: str) -> np.ndarray:
            experts = [one(name) for name in each_expert(pattern, self.config)]
            if len({w.shape for w in experts}) > 1:
                raise ValueError(f"the tensors {pattern} of {self.path} differ in their shapes")
            return np.stack(experts)

        names = self._names.of(path, is_in_layer_with_experts(self.config, path))
        pieces = {name: stacked(name) if EXPERT in name else one(name) for name in names}
        check_pieces(shape, {name: piece.shape for name, piece in pieces.items()})
        return list(pieces.values())

    def _read_tokenizer(self) -> Any:
        return read_tokenizer(self.path)
