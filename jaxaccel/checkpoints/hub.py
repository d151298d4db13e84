"""Downloading a model from the Hugging Face Hub: a checkpoint's folder, or a GGUF file by its tag."""

import glob
import re
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath

from jaxaccel.checkpoints.gguf_file import part_names
from jaxaccel.checkpoints.source import require
from jaxaccel.display.terminal import printable

GGUF_HINT = "a GGUF file on the Hub is named by its repository and a tag, as in OWNER/REPOSITORY:Q4_K_M"
# Weights in subfolders and other files, such as ONNX exports, are copies that we do not need.
_DOWNLOADS = ["model*.safetensors", "*.json", "*.jinja", "merges.txt", "vocab.txt", "tokenizer.model"]
# Such as Q4_K_M, IQ2_XXS, BF16 and MXFP4_MOE. Unsloth marks its own mixtures of types with UD.
_TAG = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q[0-9]|(?:BF|FP?)(?:16|32)|(?:MX|NV)FP4)(?:_[A-Z0-9]{1,3})*(?![A-Z0-9])"
)
# Projectors for images and draft heads lie beside a model, often with the same tag.
_COMPANION = re.compile(r"mmproj|(?:^|/)(?:mtp|dflash|eagle3|dspark)-[^/]*$", re.IGNORECASE)


def download_folder(repository: str) -> Path:
    """Returns the cached folder with a repository's safetensors, configuration and tokenizer.

    Raises:
      ValueError: if the repository cannot be had.
    """
    hub = require("huggingface_hub")
    try:
        folder = Path(hub.snapshot_download(repository, allow_patterns=_DOWNLOADS, ignore_patterns="*/*"))
        if (folder / "modules.json").exists():  # The modules of sentence-transformers have a folder each.
            hub.snapshot_download(repository, allow_patterns="[0-9]_*/config.json")
        return folder
    except (OSError, ValueError) as error:
        reason = _unknown_model(repository, error)
        if tags := _tags(_models(_cached_files(repository))):
            reason += f" Note that {GGUF_HINT}. The cached tags are {', '.join(tags)}"
        elif "gguf" in repository.lower():
            reason += f" Note that {GGUF_HINT}"
        raise ValueError(reason) from error


def no_safetensors(repository: str) -> ValueError:
    """Returns the error for a repository without safetensors. If it has GGUF files, their tags are listed."""
    files, _ = _list_files(repository)
    tags = _tags(_models(files))
    if not tags:
        return ValueError(f"{repository} has no model.safetensors and no GGUF model; .bin files are not read")
    example = "Q4_K_M" if "Q4_K_M" in tags else tags[0]
    return ValueError(
        f"{repository} holds GGUF files; choose one by its tag, as in {repository}:{example}. "
        f"The tags are {', '.join(tags)}"
    )


def download_gguf(name: str) -> Path:
    """Returns the cached GGUF file that a name stands for. Out of the Hub's reach, it is sought in the cache alone.

    Args:
      name: `owner/repository:tag`, with the tag in any case. A file's name may take the place of the tag.

    Returns:
      The file, or the first part of a split one with the others beside it.

    Raises:
      ValueError: if the repository cannot be had, or the tag is not that of exactly one model.
    """
    repository, _, tag = name.partition(":")
    files, failure = _list_files(repository)
    if failure is not None:
        return _cached_gguf(name, files, failure)
    parts = part_names(_choose(repository, tag, files))
    if missing := [part for part in parts if part not in files]:
        raise ValueError(f"{repository} lacks {printable(missing[0])}, which is a part of a split model")
    try:
        folder = require("huggingface_hub").snapshot_download(repository, allow_patterns=list(map(glob.escape, parts)))
    except Exception as error:  # Those of the HTTP client are no `OSError`.
        raise ValueError(f"{name} could not be downloaded: {_one_line(error)}") from error
    return Path(folder, parts[0])


def _cached_gguf(name: str, files: Collection[str], failure: Exception) -> Path:
    """Returns what `download_gguf` would, from the cached `files`. `failure` is why the Hub was of no use."""
    repository, _, tag = name.partition(":")
    if not _models(files):
        raise ValueError(_unknown_model(name, failure)) from failure
    reason = f"The Hub gave: {_one_line(failure)}"
    try:
        parts = part_names(_choose(f"the cached copy of {repository}", tag, files))
    except ValueError as error:
        raise ValueError(f"{error}. {reason}") from failure
    absences = []
    for snapshot in _snapshots(repository):
        missing = [part for part in parts if not (snapshot / part).is_file()]
        if not missing:
            return snapshot / parts[0]
        absences.append(missing)
    fewest = min(absences, key=len)
    raise ValueError(f"the cached copy of {repository} lacks {printable(fewest[0])}. {reason}") from failure


def _list_files(repository: str) -> tuple[set[str], Exception | None]:
    """Returns a repository's files and None, or else its cached files and the error that the Hub gave."""
    hub = require("huggingface_hub")
    try:
        info = hub.HfApi().model_info(repository, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)
    except Exception as error:  # Those of the HTTP client are no `OSError`.
        return _cached_files(repository), error
    return {file.rfilename for file in info.siblings or ()}, None


def _snapshots(repository: str) -> list[Path]:
    """Returns the folders of a repository's cached commits, newest first. Each holds only what was asked of it."""
    cache = Path(require("huggingface_hub").constants.HF_HUB_CACHE).expanduser().absolute()
    folders = cache.glob(f"models--{glob.escape(repository.replace('/', '--'))}/snapshots/*")
    return sorted(folders, key=lambda folder: folder.stat().st_mtime_ns, reverse=True)


def _cached_files(repository: str) -> set[str]:
    return {
        file.relative_to(snapshot).as_posix()
        for snapshot in _snapshots(repository)
        for file in snapshot.rglob("*")
        if file.is_file()
    }


def _models(files: Iterable[str]) -> list[str]:
    """Returns the GGUF files that are models, with the first part standing for a split one."""
    return sorted({part_names(file)[0] for file in files if _is_model(file)})


def _is_model(file: str) -> bool:
    is_importance_matrix = "imatrix" in file.lower() and _tag_of(file) is None
    return file.lower().endswith(".gguf") and not is_importance_matrix and not _COMPANION.search(file)


def _tag_of(file: str) -> str | None:
    """Returns the last type in a file's path. An earlier one is that of its source, as in `model-F16-Q4_0.gguf`."""
    tags = _TAG.findall(file.upper())
    return tags[-1] if tags else None


def _matching(tag: str, models: list[str]) -> list[str]:
    """Returns the models that have this tag, or else this file name, or else these whole words in their path."""
    wanted = tag.upper()
    if _TAG.fullmatch(wanted):
        exact = [model for model in models if _tag_of(model) == wanted]
        return exact or [model for model in models if _tag_of(model) == f"UD-{wanted}"]
    if wanted.endswith(".GGUF"):
        first = part_names(wanted)[0].upper()
        exact = [model for model in models if model.upper() == first]
        return exact or [model for model in models if PurePosixPath(model).name.upper() == first]
    words = re.compile(rf"(?:^|[-./]){re.escape(wanted)}[-./]")
    return [model for model in models if wanted and words.search(model.upper())]


def _choose(owner: str, tag: str, files: Iterable[str]) -> str:
    """Returns the one model among `files` that has this tag. Errors say that the files are those of `owner`."""
    models = _models(files)
    if not models:
        raise ValueError(f"{owner} has no GGUF model, and a tag such as {tag!r} is only for those")
    matches = _matching(tag, models)
    if not matches:
        raise ValueError(f"{owner} has no GGUF model with the tag {tag!r}; it has {', '.join(_tags(models))}")
    if len(matches) > 1:
        raise ValueError(
            f"{owner} has several models with the tag {tag!r}; "
            f"give one of these names in its place: {printable(', '.join(matches))}"
        )
    return matches[0]


def _tags(models: list[str]) -> list[str]:
    """Returns for each model what selects it: its tag, or its file's name if it has no tag to itself."""
    tags = [_tag_of(model) for model in models]
    names = (tag if tag and tags.count(tag) == 1 else model for tag, model in zip(tags, models, strict=True))
    return sorted(map(printable, names))


def _unknown_model(name: str, error: Exception) -> str:
    return f"unknown model {name!r}: it is no folder, and the Hub gave: {_one_line(error)}"


def _one_line(error: Exception) -> str:
    return printable(" ".join(str(error).split()))
