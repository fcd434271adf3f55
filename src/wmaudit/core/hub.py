"""Checkpoints on the Hugging Face Hub, named `owner/name` or `owner/name:path/in/repository`."""

from __future__ import annotations

import re
from pathlib import Path, PurePosixPath

from wmaudit.core.errors import InputError
from wmaudit.core.weights import SUFFIXES

NAME = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(:(?P<path>.+))?")
SETTINGS = ("config.yaml", "args.json")
MOST_FILES = 3


def is_hub_name(name: str) -> bool:
    """False for what is more likely a mistyped local path, which must not be sent anywhere."""
    match = NAME.fullmatch(name)
    if match is None:
        return False
    return not (Path(name.partition("/")[0]).exists() or match["repo"].lower().endswith(SUFFIXES))


def download(name: str) -> Path:
    """The local copy of the named file or folder, with its settings files."""
    import huggingface_hub as hub

    repo, _, inside = name.partition(":")
    wanted = PurePosixPath(inside)
    try:
        listed = [PurePosixPath(file) for file in hub.list_repo_files(repo)]
        weights = [f for f in listed if f.is_relative_to(wanted) and f.suffix in SUFFIXES]
        if not 0 < len(weights) <= MOST_FILES:
            example = next((f for f in weights + listed if f.suffix in SUFFIXES), "PATH")
            raise InputError(
                f"{name} holds {len(weights)} weight files. Name one: {repo}:{example}"
            )
        settings = [f for f in listed if f.name in SETTINGS and weights[0].is_relative_to(f.parent)]
        folder = hub.snapshot_download(repo, allow_patterns=[str(f) for f in weights + settings])
    except InputError:
        raise
    except Exception as error:  # the hub's client raises its own errors and its HTTP library's
        raise InputError(
            f"{name} is not a local path, and the Hugging Face Hub did not give it "
            f"({type(error).__name__}). Check the name and the network."
        ) from error
    return Path(folder, weights[0] if len(weights) == 1 else wanted)
