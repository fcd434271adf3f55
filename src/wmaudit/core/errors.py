"""The error that a user can fix, and the helpers that word it."""

from __future__ import annotations

import difflib
import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import metadata
from importlib.util import find_spec

EXTRAS = {
    "planning": ("dm_control", "gymnasium", "cv2"),
    "atari": ("ale_py", "gymnasium", "cv2"),
    "crafter": ("crafter", "gymnasium", "cv2"),
    "video": ("diffusers", "transformers", "cloudpickle", "cma", "cv2"),
    "ray": ("ray",),
}


class InputError(ValueError):
    """Bad input. The message names the cause and the fix; the command line exits with status 2."""


@contextmanager
def blamed(message: str) -> Iterator[None]:
    """For a parser, which damaged input can make fail in any way. The cause follows `message`."""
    try:
        yield
    except (InputError, PermissionError):
        raise
    except Exception as error:
        raise InputError(f"{message}: {str(error) or type(error).__name__:.300}") from error


def unknown(what: str, name: str, choices: Iterable[str]) -> InputError:
    """The error for a name that is not among `choices`, with the nearest ones."""
    valid = sorted(choices)
    near = difflib.get_close_matches(name.lower(), valid, n=3)
    hint = f"Did you mean {' or '.join(near)}?" if near else f"Choose from: {', '.join(valid)}."
    return InputError(f"Unknown {what} {name!r}. {hint}")


def require_extra(extra: str) -> None:
    """Refuse to go on unless the packages of an optional extra are installed."""
    if missing := [module for module in EXTRAS[extra] if find_spec(module) is None]:
        # The packages themselves are named, so that the command needs no checkout of wmaudit.
        listed = (line.partition(";") for line in metadata.requires("wmaudit") or ())
        packages = [name.strip() for name, _, when in listed if re.search(rf"\b{extra}\b", when)]
        raise InputError(
            f"This needs the extra wmaudit[{extra}] ({', '.join(missing)} not installed). "
            f"Run: pip install {shlex.join(packages)}"
        )
