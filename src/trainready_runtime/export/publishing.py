"""Uploads an export to the Hugging Face Hub."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, HfApi, errors

from trainready_runtime.core.errors import Failure, describe
from trainready_runtime.core.events import Events

_LOGIN_HINT = "log in with `trainready run -- hf auth login`, or set `HF_TOKEN`; the token must allow writing"


def repository_of(name: str) -> str:
    """Returns OWNER/NAME, and checks that the login can push. It runs first, so that no export is wasted."""
    with _hub_errors(name):
        login = HfApi().whoami()
    repository = name if "/" in name else f"{login['name']}/{name}"
    if reason := _why_not_writable(repository, login):
        raise Failure(f"cannot push to `{repository}`: {reason}", blame="input", hint=_LOGIN_HINT)
    return repository


def _why_not_writable(repository: str, login: dict[str, Any]) -> str | None:
    """Returns why this `whoami` cannot push, or None. In unclear cases the push itself decides."""
    owner = repository.partition("/")[0].lower()
    token = (login.get("auth") or {}).get("accessToken") or {}
    if token.get("role") == "read":
        return "the token is read-only"
    if token.get("fineGrained"):
        for scope in token["fineGrained"].get("scoped", []):
            covers = scope["entity"].get("name", owner).lower() in (owner, repository.lower())
            writes = any(each.startswith("repo.") and each.endswith("write") for each in scope["permissions"])
            if covers and writes:
                return None
        return "the fine-grained token has no write permission for it"
    accounts = [account["name"].lower() for account in (login, *login.get("orgs", []))]
    if "orgs" in login and owner not in accounts:
        return f"you are logged in as `{login['name']}`, who is not a member of `{owner}`"
    return None


def push(name: str, files: dict[str, str], card: str, events: Events, *, public: bool) -> str:
    """Uploads the files in one commit. `files` maps paths in the repository to local paths."""
    hub = HfApi()
    with _hub_errors(name):
        url = hub.create_repo(name, private=not public, exist_ok=True)
        contents: dict[str, Path | bytes] = {
            repo_path: Path(local_path) for repo_path, local_path in files.items()
        }
        contents["README.md"] = card.encode()
        if hub.file_exists(name, "README.md"):
            events.notice(f"`{name}` has a model card already, which is kept")
            del contents["README.md"]
        additions = [CommitOperationAdd(repo_path, content) for repo_path, content in contents.items()]
        hub.create_commit(name, additions, commit_message="Add an export from trainready")
    return str(url)


@contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except errors.LocalTokenNotFoundError:
        raise Failure("`--push-to-hub` needs a login", blame="input", hint=_LOGIN_HINT) from None
    except errors.HFValidationError as error:
        raise Failure(f"`{name}` is not a valid Hub name", blame="input", hint="give OWNER/NAME") from error
    except Exception as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403):
            cause = f"the Hub does not let this login write to `{name}` (HTTP {status})"
            raise Failure(cause, blame="input", hint=_LOGIN_HINT) from error
        hint = "check the network and `HF_HUB_OFFLINE`"
        raise Failure(
            f"`{name}` could not be pushed: {describe(error)}", blame="machine", hint=hint
        ) from error
