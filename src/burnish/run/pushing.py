"""Uploading an export to the Hugging Face Hub. This is the only module that sends a model anywhere.

All files go in one commit, so a repository never shows half of a model.
"""

import json
import logging
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Any

from burnish.errors import BurnishError, brief, listing
from burnish.hub import ADAPTER_CONFIG, looks_like_path

logger = logging.getLogger(__name__)

_ADAPTERS_BASE = "base_model_name_or_path"
# Transformers notes under such keys where it read a config or a tokenizer's files.
_ENDINGS_OF_PLACES = ("name_or_path", "_file")
_ADVICE_BY_STATUS: dict[int, str] = {
    HTTPStatus.UNAUTHORIZED: "the Hub does not accept the login (401). Run `hf auth login`, or set HF_TOKEN",
    HTTPStatus.FORBIDDEN: "the token may not write there (403). Check the owner's name, and the token's rights",
    HTTPStatus.TOO_MANY_REQUESTS: "the Hub has had too many requests (429). Wait a few minutes",
}


def check_push(repository: str | None, public: bool) -> None:
    """Refuses what is known to be wrong without asking the Hub."""
    if repository is None:
        if public:
            raise BurnishError("--public says how to upload, but nothing is uploaded. Add --push REPO, or remove it.")
        return
    from huggingface_hub import errors, utils

    try:
        utils.validate_repo_id(repository)
    except errors.HFValidationError:
        raise BurnishError(
            f'--push is {brief(repository)}, but should name a repository of the Hub, as "owner/model" does.'
        ) from None


def push_export(folder: Path, names: Sequence[str], repository: str, public: bool) -> None:
    """Uploads the named files of the folder, and no other. A repository that is there keeps its visibility."""
    from huggingface_hub import CommitOperationAdd, HfApi

    api = HfApi(library_name="burnish")
    try:
        address = api.create_repo(repository, private=not public, exist_ok=True)
        # A bare name now has its owner.
        info = api.model_info(address.repo_id)
        if not public and not info.private:
            raise BurnishError(
                f"{address.repo_id} is a public repository, so nothing was uploaded. The export in {folder} is whole. "
                "To publish it, add --public. To keep it private, name another repository."
            )
        additions = [CommitOperationAdd(name, _content_to_upload(folder / name)) for name in names]
        api.create_commit(address.repo_id, additions, commit_message="Upload a model trained with Burnish")
    except BurnishError:
        raise
    except Exception as error:  # Its errors share no base: those of its HTTP client, of Xet, of the disk and its own.
        raise BurnishError(
            f"The upload to {repository} failed: {_reason(error)}. The export in {folder} is whole, and the same "
            "command tries again."
        ) from None

    logger.info("Uploaded to %s, which is %s.", address, "private" if info.private else "public")
    if public and info.private:
        logger.warning("The repository was there already, and stays private. Its settings on the Hub can publish it.")
    _warn_of_older_weights([file.rfilename for file in info.siblings or ()], names)


def _reason(error: Exception) -> str:
    # The client wraps the failure of a large file's upload in an error of its own.
    cause = error.__cause__ if isinstance(error, RuntimeError) and error.__cause__ else error
    status = getattr(getattr(cause, "response", None), "status_code", None)
    if status in _ADVICE_BY_STATUS:
        return _ADVICE_BY_STATUS[status]
    detail = str(getattr(cause, "server_message", None) or cause).strip().partition("\n")[0].rstrip(".")
    if status is not None:
        return f"the Hub answers with the status {status}: {detail}"
    return detail or type(cause).__name__


def _warn_of_older_weights(before: Sequence[str], uploaded: Sequence[str]) -> None:
    """Transformers prefers an adapter to a whole model, and one file to shards, whichever is newer."""
    older = [name for name in before if name.endswith(".safetensors") and name not in uploaded]
    if older and any(name.endswith(".safetensors") for name in uploaded):
        logger.warning(
            "The repository still has %s, which a library may load in place of this model. Delete that on the Hub.",
            listing(older, 3),
        )


def _content_to_upload(file: Path) -> Path | bytes:
    """A config is sent without the paths of this machine. The local one keeps them, since PEFT finds a base by one."""
    if not file.match("*config*.json"):
        return file
    config = json.loads(file.read_text(encoding="utf-8"))
    cleaned = _without_places(config)
    if file.name == ADAPTER_CONFIG:
        base = config[_ADAPTERS_BASE]
        is_on_hub = config["revision"] is not None and not looks_like_path(base)
        # The folder's bare name would pass for the id of somebody else's model.
        cleaned[_ADAPTERS_BASE] = base if is_on_hub else None
        if not is_on_hub:
            logger.warning("The adapter's base is a local folder, so the uploaded adapter names none.")
    return file if cleaned == config else (json.dumps(cleaned, indent=2) + "\n").encode()


def _without_places(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_places(inner) for key, inner in value.items() if not _names_a_place(key, inner)}


def _names_a_place(key: str, value: Any) -> bool:
    # A classifier's label2id may have such a key too, but with a number.
    return key.endswith(_ENDINGS_OF_PLACES) and isinstance(value, str)
