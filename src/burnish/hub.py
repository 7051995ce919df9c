"""A checkpoint's files by name, from a folder or from one commit of a Hub repository."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from burnish.errors import BurnishError

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
_UNKNOWN = "no folder has that name, and the Hub does not serve it. Check the spelling, or log in if it is private"


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    commit: str | None = None
    """Set for a Hub repository, whose files are then fetched as they are asked for."""
    subfolder: str = ""
    """Begins every file's name, with its slash."""

    def file(self, filename: str) -> Path | None:
        """The local path of one file, or None if the checkpoint has no such file."""
        filename = self.subfolder + filename
        path = self.folder / filename
        if path.is_file():
            return path
        return _download(self.name, filename, self.commit) if self.commit else None

    def json(self, filename: str, kind: type = dict) -> Any:
        """One JSON file of the checkpoint; empty if there is none."""
        path = self.file(filename)
        if path is None:
            return kind()
        try:
            content = json.loads(path.read_text(encoding="utf-8-sig"))
        except ValueError as error:
            raise BurnishError(f"{self.name}: {filename} is not valid JSON: {error}.") from None
        if not isinstance(content, kind):
            raise BurnishError(f"{self.name}: {filename} should hold a JSON {'object' if kind is dict else 'list'}.")
        return content


def open_checkpoint(name: str, revision: str | None = None) -> Checkpoint:
    """Finds a model folder, the model of a run folder, or a Hub id. Only the config is downloaded here."""
    path = Path(name).expanduser()
    if path.is_dir():
        if revision:
            raise BurnishError(f'"{name}" is a folder, and a revision applies only to a Hub id. Unset the revision.')
        for folder in (path, path / "model"):
            if (folder / CONFIG).is_file():
                return Checkpoint(name, folder)
        raise BurnishError(f"{name} holds no {CONFIG}, so it is neither a model folder nor a finished run.")
    if path.is_file():
        raise BurnishError(f"{name} is a file. Name the folder that holds the model's {CONFIG} and weights.")
    if looks_like_path(name):
        raise BurnishError(f"The model folder {name} does not exist.")
    config = _download(name, CONFIG, revision)
    if config is None:
        raise BurnishError(f'The Hub repository "{name}" has no {CONFIG}, so it is not a Transformers checkpoint.')
    return Checkpoint(name, config.parent, commit=config.parent.name)


def looks_like_path(name: str) -> bool:
    return name.startswith((".", "/", "~")) or name.count("/") > 1


@cache
def _download(repository: str, filename: str, revision: str | None) -> Path | None:
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        known = try_to_load_from_cache(repository, filename, revision=revision)
        if filename != CONFIG and known is not None and not isinstance(known, str):
            return None  # The cache remembers that this commit lacks the file.
        return Path(hf_hub_download(repository, filename, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.GatedRepoError:
        reason = "it is gated. Accept its terms on its Hub page, then run `hf auth login`"
    except errors.RevisionNotFoundError:
        reason = f'it has no revision "{revision}"'
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        reason = _UNKNOWN
    except errors.LocalEntryNotFoundError as error:
        # A mirror of the Hub answers with a bare status, which arrives here.
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        # Weights are fetched last. With them cached and no Hub, what the cache lacks the checkpoint lacks.
        whole = any(
            isinstance(try_to_load_from_cache(repository, name, revision=revision), str)
            for name in (WEIGHTS, WEIGHTS_INDEX)
        )
        if filename != CONFIG and (status == 404 or whole):
            return None
        reason = (
            _UNKNOWN if status in (401, 403, 404) else f"the Hub is out of reach, and {filename} is not in the cache"
        )
    except (errors.HfHubHTTPError, OSError) as error:
        refused = isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 401
        reason = _UNKNOWN if refused else f"fetching {filename} failed: {str(error).strip().splitlines()[0]}"
    raise BurnishError(f'Cannot load the model "{repository}": {reason}.')
