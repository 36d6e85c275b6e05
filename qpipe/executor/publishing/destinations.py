"""Puts a repository's files on the Hub, or in a folder."""

import filecmp
import shutil
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub.errors import HfHubHTTPError

from qpipe.checkpoint.hub import quiet, retried
from qpipe.errors import QpipeError, failure, one_line, refusal, some_of
from qpipe.executor.child import explain
from qpipe.executor.publishing.contents import Contents
from qpipe.plan.output import check_writable
from qpipe.report.card import is_unedited
from qpipe.report.folder import CARD
from qpipe.support.files import atomic, files_in

_LOGIN = "run `hf auth login`, or set HF_TOKEN, with a token that may write there"


def _is_same(path: Path, content: Path | bytes) -> bool:
    if not path.is_file():
        return False
    return path.read_bytes() == content if isinstance(content, bytes) else filecmp.cmp(path, content, shallow=False)


def write_folder(files: Contents, folder: Path) -> None:
    """It replaces only what an earlier publishing wrote, which its unedited card shows."""
    check_writable(folder, "the repository's folder", "give --to a folder that you can write.")
    present = [name for name in files_in(folder) if not name.startswith(".")] if folder.is_dir() else []
    same = {name for name in present if name in files and _is_same(folder / name, files[name])}
    is_own = CARD in present and is_unedited(folder / CARD)
    if others := [name for name in present if name not in same and not (is_own and name in files)]:
        raise refusal(f"{folder} holds other files: {some_of(others)}.", "give --to a new or an empty folder.")
    try:
        for name, content in ((name, own) for name, own in files.items() if name not in same):
            with atomic(folder / name) as partial:
                partial.write_bytes(content) if isinstance(content, bytes) else shutil.copyfile(content, partial)
    except OSError as error:
        raise explain(error, "writing the repository", folder) from None


def check_login() -> None:
    if not hub.get_token():
        raise refusal("uploading needs a login to the Hub.", f"{_LOGIN}; or write the repository with --to FOLDER.")


def upload(files: Contents, repository: str, is_private: bool, replaces: bool) -> str:
    """In one commit. The Hub keeps the large files of a broken upload, and the next one does not send them again."""
    api = hub.HfApi()
    try:
        with quiet():
            address = api.create_repo(repository, private=is_private or None, exist_ok=True)
            stale = _stale_files(api, files, repository, is_private, replaces)
        added = [hub.CommitOperationAdd(name, content) for name, content in files.items()]
        api.create_commit(
            repository, [*map(hub.CommitOperationDelete, stale), *added], commit_message="Publish with qpipe"
        )
    except QpipeError:
        raise
    except Exception as error:  # the client's network errors share no base class
        if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403):
            raise refusal(
                f"the Hub does not let this login write to {repository}.", f"check the owner; {_LOGIN}."
            ) from None
        cause = f"the upload to {repository} broke off: {one_line(error.__cause__ or error)}"
        raise failure(cause, "run the same command again: what has arrived is not sent again.") from None
    return str(address)


def _stale_files(api: hub.HfApi, files: Contents, repository: str, is_private: bool, replaces: bool) -> list[str]:
    """Those to delete. Without `replaces` nothing is deleted, and only what qpipe published is written over."""
    info = retried(lambda: api.model_info(repository))
    if is_private and not info.private:
        raise refusal(f"{repository} exists and is public.", "make it private on its page, or leave out --private.")
    present = [own.rfilename for own in info.siblings or [] if own.rfilename != ".gitattributes"]
    if replaces or not present:
        return [name for name in present if name not in files]
    is_own = CARD in present and is_unedited(Path(api.hf_hub_download(repository, CARD, revision=info.sha)))
    if others := [name for name in present if name not in files] or ([] if is_own else present):
        what = f"other files: {some_of(others)}" if is_own or CARD not in present else "a card that is not qpipe's own"
        raise refusal(f"{repository} holds {what}.", "choose another name, or add --replace to replace all its files.")
    return []
