"""Checkpoints on the Hugging Face Hub, named `owner/name` or `owner/name:path/in/repository`."""

from __future__ import annotations

import re
from pathlib import Path, PurePosixPath

from wmaudit.core.errors import InputError
from wmaudit.core.files import typed
from wmaudit.core.weights import SUFFIXES

NAME = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(:(?P<path>.+))?")
SETTINGS = ("config.yaml", "args.json")
MOST_FILES, WEIGHTS = 4, (*SUFFIXES, ".pkl")  # PlaNet saves four files
FORMS = (".fp16.safetensors", ".safetensors", ".fp16.bin", ".bin")


def is_hub_name(name: str) -> bool:
    """False for what is more likely a mistyped local path, which must not be sent anywhere."""
    match = NAME.fullmatch(name)
    if match is None:
        return False
    return not (Path(name.partition("/")[0]).exists() or match["repo"].lower().endswith(WEIGHTS))


def is_model_folder(listed: list[PurePosixPath], root: PurePosixPath) -> bool:
    """Whether diffusers or transformers saved it."""
    names = {file.name for file in listed if root in (file.parent, file.parent.parent)}
    return any(
        name.startswith(("diffusion_pytorch_model", "preprocessor_config")) for name in names
    )


def one_form(listed: list[PurePosixPath], root: PurePosixPath) -> list[str]:
    """A model's settings, and in each of its folders the smallest form of the weights."""
    folders = {f.parent for f in listed if f.name.endswith("config.json")}
    folders = {f for f in folders if root in (f, f.parent) and f.name != "safety_checker"}
    chosen = [f for f in listed if f.parent in folders | {root} and f.suffix in (".json", ".txt")]
    for folder in folders:
        inside = [f for f in listed if f.parent == folder and "model" in f.name]
        forms = ([f for f in inside if "".join(f.suffixes) == form] for form in FORMS)
        chosen += next(filter(None, forms), [])
    return sorted(map(str, chosen))


def locate(name: str) -> Path:
    """A local file or folder, or the local copy of what the name means on the Hub."""
    if (path := typed(name)).exists():
        return path
    if not is_hub_name(name):
        raise InputError(f"There is no file or folder {path}.")
    return download(name)


def download(name: str) -> Path:
    """The local copy of the named file or folder. Without a network, an earlier copy will do."""
    import huggingface_hub as hub

    repo, _, inside = name.partition(":")
    try:
        try:
            listed, offline = [PurePosixPath(file) for file in hub.list_repo_files(repo)], False
        except Exception:
            kept = Path(hub.snapshot_download(repo, local_files_only=True, ignore_patterns="*"))
            listed, offline = [PurePosixPath(f.relative_to(kept)) for f in kept.rglob("*.*")], True
        wanted, main = _choose(name, listed, PurePosixPath(inside))
        for file in wanted:
            copy = Path(hub.hf_hub_download(repo, file, local_files_only=offline))
    except InputError:
        raise
    except Exception as error:  # the hub's client raises its own errors and its HTTP library's
        raise InputError(
            f"{name} is not a local path, and the Hugging Face Hub did not give it "
            f"({type(error.__context__ or error).__name__}). Check the name and the network."
        ) from error
    return copy.parents[file.count("/")] / main


def _choose(
    name: str, listed: list[PurePosixPath], root: PurePosixPath
) -> tuple[list[str], PurePosixPath]:
    """The files to fetch, settings included, and the file or folder that holds the model."""
    if is_model_folder(listed, root):
        return one_form(listed, root), root
    weights = [f for f in listed if f.is_relative_to(root) and f.suffix in WEIGHTS]
    if not 0 < len(weights) <= MOST_FILES:
        example = next((f for f in weights + listed if f.suffix in WEIGHTS), "PATH")
        repo = name.partition(":")[0]
        raise InputError(f"{name} holds {len(weights)} weight files. Name one: {repo}:{example}")
    runs = {f: f.parents[f.parent.name == ".hydra"] for f in listed if f.name in SETTINGS}
    settings = [file for file, run in runs.items() if weights[0].is_relative_to(run)]
    return [str(f) for f in weights + settings], weights[0] if len(weights) == 1 else root
