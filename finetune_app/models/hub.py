"""Files from the Hugging Face hub. The hub is never asked about what its cache knows."""

from collections.abc import Sequence
from pathlib import Path

from finetune_app.runtime.errors import UserError, first_line


def cached_file(repository: str, names: Sequence[str]) -> Path | None:
    """The first of these files that the cache has."""
    known = (_in_cache(repository, name) for name in names)
    return next((Path(found) for found in known if isinstance(found, str)), None)


def hub_file(repository: str, names: Sequence[str]) -> Path | None:
    """One of these files from the cache, or else the first that the hub has, if it has any."""
    if found := cached_file(repository, names):
        return found
    # The cache also remembers which files the hub did not have.
    unknown = (name for name in names if not is_known(repository, name))
    return next(filter(None, (_download(repository, name) for name in unknown)), None)


def file_beside(repository: str, name: str, weights: Sequence[str]) -> Path | None:
    """A file that a model can do without is not asked for once its weights are in the cache."""
    find = cached_file if cached_file(repository, weights) else hub_file
    return find(repository, [name])


def is_known(repository: str, name: str) -> bool:
    """Whether the cache has this file, or knows that the hub has not."""
    return _in_cache(repository, name) is not None


def _in_cache(repository: str, name: str) -> object:
    from huggingface_hub import try_to_load_from_cache

    plain, _, revision = repository.partition("@")
    try:
        return try_to_load_from_cache(plain, name, revision=revision or None)
    except ValueError:
        raise UserError(f"{repository} is neither a folder nor a hub id.") from None


def _download(repository: str, name: str) -> Path | None:
    from huggingface_hub import errors, hf_hub_download

    plain, _, revision = repository.partition("@")
    try:
        return Path(hf_hub_download(plain, name, revision=revision or None))
    except errors.HFValidationError:
        raise UserError(f"{repository} is neither a folder nor a hub id.") from None
    except Exception as error:  # the client's errors share no narrower base class
        if type(error) is OSError and error.errno:
            raise  # such as a full disk
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
        status = getattr(getattr(cause or error, "response", None), "status_code", None)
        is_whole = isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError)
        if status == 404 and not is_whole:
            return None
        if is_whole or status in (401, 403):
            raise UserError(
                f"{repository} is no folder, and the hub has no such model or refuses it (HTTP "
                f"{status}). Check the name. A private or gated model needs `hf auth login`."
            ) from error
        raise UserError(
            f"The hub cannot be reached for {name} of {repository}, which is not in the cache: "
            f"{first_line(cause or error)}\nTry again later, or name local files with "
            "model.name= or model.weights=."
        ) from error
