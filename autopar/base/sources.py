"""What caches on disk are keyed by, so that they never serve another version of autopar."""

import functools
import hashlib
import importlib.resources
from pathlib import Path


@functools.cache
def source_digest() -> str:
    """Of the package's and the solver's code. A version's number would miss a checkout's edits."""
    digest = hashlib.sha256()
    for package in ("autopar", "autopar_solver"):
        for path in sorted(Path(str(importlib.resources.files(package))).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
