"""Finds a model's files in a folder, on the hub, or in the hub's cache when the hub is down.

This is the only code that calls the hub. Libraries are given the folder, since they would retry for minutes.
"""

import asyncio
import contextlib
import errno
import os
import threading
import uuid
from collections.abc import Callable, Collection
from concurrent.futures import Future
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import huggingface_hub as hub
import orjson
from huggingface_hub import constants, errors

from rerankq.logs import log
from rerankq.ranking.types import ModelError
from rerankq_client.errors import on_one_line

# How long the hub has to answer. It gets longer when there is nothing else to start from.
CACHED_TIMEOUT_S, UNCACHED_TIMEOUT_S = 3, 10

# In the order of transformers' preference. An index names the shards of a large model.
WEIGHTS_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# The model card, configurations, tokenizers, chat templates and sentence-transformers modules.
SMALL_FILES = (
    *("README.md", "config*.json", "*_config.json", "modules.json"),
    *("tokenizer*.json", "*tokens*.json", "vocab*", "merges.txt", "tekken.json", "*.model", "*.jinja"),
)
MODULE_FOLDERS = "[0-9]*_*"
# In the config.json of a student that `distill` saved.
PROVENANCE_KEY = "rerankq"
OTHER_FORMATS = {
    "adapter_config.json": "it is only an adapter; merge it into its base model, and name that folder",
    "*.gguf": "its weights are GGUF; name the original model, or serve it with llama.cpp and set 'base_url'",
    "*.onnx": "its weights are ONNX; name the original model, with safetensors or PyTorch weights",
}

T = TypeVar("T")
Download = Callable[[str], Path]
Fetch = Callable[[Collection[str], Download], None]
"""Given the names of a repository's files, downloads those that are needed."""


class ModelFiles(NamedTuple):
    """A folder that holds a model's files."""

    folder: Path
    commit: str | None = None
    """The hub's commit, if the folder is in the hub's cache."""


def find_checkpoint(name: str, revision: str | None) -> ModelFiles:
    """The files of a model that is a folder or a hub name. Blocks."""
    if folder := _as_folder(name):
        if problem := _why_no_checkpoint(os.listdir(folder)):  # noqa: PTH208
            raise ModelError(problem)
        return ModelFiles(folder)
    return _from_hub(name, revision, _fetch_checkpoint)


def find_tokenizer(name: str) -> Path:
    """The tokenizer.json of a name that is such a file, a folder or a hub name. Blocks."""
    if (path := Path(name).expanduser()).is_file():
        return path
    return (_as_folder(name) or _from_hub(name, None, _fetch_tokenizer).folder) / "tokenizer.json"


async def without_waiting_at_exit(work: Callable[..., T], *arguments: object) -> T:
    """Like `asyncio.to_thread`, but a command that is stopped does not wait for the end of a download."""
    return await asyncio.wrap_future(_on_daemon_thread(partial(work, *arguments)))


def weights_file(names: Collection[str]) -> str | None:
    return next((name for name in WEIGHTS_FILES if name in names), None)


def explain_os_error(error: BaseException) -> str | None:
    """The cause and the remedy, if the machine is at fault and not the model."""
    if not isinstance(error, OSError):
        return None
    where = error.filename or constants.HF_HUB_CACHE
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"the disk is full at {where}; free some space, or set HF_HOME to a folder on another disk"
    if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
        remedy = ", or set HF_HOME to a folder of its own" if constants.HF_HUB_CACHE in str(where) else ""
        return f"there is no permission for {where}; give this user access{remedy}"
    return None


# Folders


def _as_folder(name: str) -> Path | None:
    """None for a name that could be on the hub."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib raises for an unknown user)
    try:
        if name and path.is_dir():
            next(path.iterdir(), None)
            return path
        if path.is_file():
            raise ModelError("it is a file; name the folder that has config.json, or a model on the hub")
    except OSError as error:
        raise ModelError(explain_os_error(error) or f"{error.strerror}; check the path") from error
    if path.is_absolute() or name.startswith((".", "~")) or (name.count("/") > 1 and "://" not in name):
        raise ModelError(f"there is no such folder as {path.absolute()}; check the path")
    return None


def _why_no_checkpoint(names: Collection[str]) -> str | None:
    if weights_file(names):
        return None if "config.json" in names else "it has no config.json; add the one of these weights"
    for pattern, problem in OTHER_FORMATS.items():
        if any(fnmatch(name, pattern) for name in names):
            return problem
    return "it has no model.safetensors or pytorch_model.bin; name a model or a folder that has one"


# The hub and its cache


def _fetch_checkpoint(names: Collection[str], download: Download) -> None:
    if problem := _why_no_checkpoint(names):
        raise ModelError(problem)
    for name in names:
        folder, _, own_name = name.rpartition("/")
        is_small = any(fnmatch(own_name, pattern) for pattern in SMALL_FILES)
        if fnmatch(folder, MODULE_FOLDERS):
            siblings = [each.removeprefix(f"{folder}/") for each in names if each.startswith(f"{folder}/")]
            if is_small or own_name == weights_file(siblings):
                download(name)
        elif is_small and folder in ("", "additional_chat_templates"):
            download(name)
    # The weights come last, so that a cached copy which has them is complete.
    weights = download(str(weights_file(names)))
    if weights.suffix == ".json":
        for shard in sorted(set(orjson.loads(weights.read_bytes())["weight_map"].values())):
            download(shard)


def _fetch_tokenizer(names: Collection[str], download: Download) -> None:
    if "tokenizer.json" not in names:
        raise ModelError("it has no tokenizer.json; name a model or a folder that has one")
    download("tokenizer.json")


def _from_hub(name: str, revision: str | None, fetch: Fetch) -> ModelFiles:
    """The hub's current files if it gives them, and otherwise those that it gave last."""
    revision = revision or "main"
    repository = Path(constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
    cached = _cached(repository, revision, fetch)
    if cached and constants.HF_HUB_OFFLINE:
        return cached
    try:
        return _download(
            name, revision, repository, fetch, CACHED_TIMEOUT_S if cached else UNCACHED_TIMEOUT_S
        )
    except ModelError:
        raise
    except Exception as error:  # The hub's errors, its HTTP client's and its downloader's share no class.
        cause, remedy = _explain(error, name, revision)
        if not cached:
            raise ModelError(f"{cause}; {remedy}") from error
        log.warning(
            "the hub did not give the model, so its cached copy is used",
            model=name,
            commit=cached.commit,
            cause=cause,
        )
        return cached


def _cached(repository: Path, revision: str, fetch: Fetch) -> ModelFiles | None:
    """The cache's copy, if `fetch` finds all that it needs there."""
    with contextlib.suppress(OSError, ModelError, ValueError, KeyError):
        reference = repository / "refs" / revision
        commit = reference.read_text().strip() if reference.is_file() else revision
        folder = repository / "snapshots" / commit

        def existing(filename: str) -> Path:
            (folder / filename).stat()
            return folder / filename

        fetch([str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()], existing)
        return ModelFiles(folder, commit)
    return None


def _download(name: str, revision: str, repository: Path, fetch: Fetch, timeout_s: float) -> ModelFiles:
    def in_time(call: Callable[[], T]) -> T:
        # The client's own time-out covers neither looking up a host nor a reply that trickles in.
        return _on_daemon_thread(call).result(timeout_s)

    # Pinned first, so that the weights and the tokenizer come from one commit.
    info = in_time(partial(hub.model_info, name, revision=revision, timeout=2 * timeout_s))
    commit = str(info.sha)
    folder = repository / "snapshots" / commit

    def download(filename: str) -> Path:
        if not (folder / filename).exists():
            # One try first, since a download retries for minutes.
            url = hub.hf_hub_url(name, filename, revision=commit)
            in_time(partial(hub.get_hf_file_metadata, url, timeout=2 * timeout_s))
        return Path(hub.hf_hub_download(name, filename, revision=commit))

    fetch([file.rfilename for file in info.siblings or ()], download)
    if revision != commit:
        _point_to(repository / "refs" / revision, commit)
    return ModelFiles(folder, commit)


def _point_to(reference: Path, commit: str) -> None:
    """Done last, so that a download that is cut off leaves the earlier commit in use."""
    with contextlib.suppress(OSError):  # The cache may be read-only.
        reference.parent.mkdir(parents=True, exist_ok=True)
        temporary = reference.with_name(uuid.uuid4().hex)
        temporary.write_text(commit)
        temporary.replace(reference)


def _explain(error: Exception, name: str, revision: str) -> tuple[str, str]:
    """The cause of a failed call to the hub, and its remedy."""
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if isinstance(error, errors.HFValidationError):
        return "it is neither a folder nor a hub name", "give a path, or a name of the form owner/model"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "it is not in the cache, and HF_HUB_OFFLINE is set", "unset that, or name a folder"
    if isinstance(error, errors.GatedRepoError):
        return "it is gated", f"accept its terms on the hub's page for {name}, and set HF_TOKEN"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"it has no revision {revision!r}", "set 'revision' to one of its branches, tags or commits"
    if isinstance(error, errors.RepositoryNotFoundError) or status == 404:
        return (
            "there is no such folder, and no such model on the hub",
            "check the name, or set HF_TOKEN if it is private",
        )
    if status in (401, 403):
        return f"the hub refuses access to it ({status})", "check the name and HF_TOKEN"
    if problem := explain_os_error(error):
        cause, _, remedy = problem.rpartition("; ")
        return cause, remedy
    if isinstance(error, TimeoutError):
        cause = "does not answer"
    else:
        cause = f"answers {status}" if status else f"failed ({on_one_line(error)[:120]})"
    return (
        f"the hub {cause}",
        "it is not in the cache, so check the network and HF_ENDPOINT, or name a folder",
    )


def _on_daemon_thread(work: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="hub", daemon=True).start()
    return future
