"""A model's repository on the Hugging Face Hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitInfo, HfApi
from huggingface_hub.errors import HfHubHTTPError

from burnish.errors import BurnishError
from burnish.runs.contents import ADAPTER_FILES, MODEL_FILES, PREVIOUS_RUNS, TRAINED_BESIDE

# Checkpoints, earlier runs, work in progress, and files that hold the dataset's text or this machine's paths.
_STAYS_HERE = [
    *("checkpoint-*", "last-checkpoint/*", ".*", "_*", "*.old", f"{PREVIOUS_RUNS}/*", f"*/{PREVIOUS_RUNS}/*"),
    *("completions.jsonl", "report.html", "run.json", "trace.json"),
]


class Repository:
    """Is made, with its branch, if it does not exist. `name` is then its full id."""

    def __init__(self, name: str, *, token: str | None, private: bool | None, revision: str | None) -> None:
        self._api, self._revision = HfApi(token=token), revision
        with _explained(f"The repository {name!r} cannot be made on the hub"):
            self.name = self._api.create_repo(name, private=private, exist_ok=True).repo_id
            if revision not in (None, "main") and not str(revision).startswith("refs/"):
                self._api.create_branch(self.name, branch=str(revision), exist_ok=True)

    def upload_model(self, folder: Path, message: str | None, *, base: str) -> CommitInfo:
        """Removes the files of an earlier model, which would be loaded with this one's or ahead of them."""
        holds_base = base.lower() == self.name.lower() and (folder / "adapter_config.json").exists()
        replaced = [
            *(ADAPTER_FILES if holds_base else MODEL_FILES),
            *(f"{name}/*" for name in TRAINED_BESIDE),
        ]
        return self._upload(folder, "", message, _STAYS_HERE, replaced)

    def upload_checkpoint(self, folder: Path, name: str, message: str) -> CommitInfo:
        return self._upload(folder, name, message, None, ["*"])

    def _upload(
        self,
        folder: Path,
        place: str,
        message: str | None,
        ignored: list[str] | None,
        replaced: list[str] | None,
    ) -> CommitInfo:
        with _explained(f"The upload to {self.name!r} failed, and what was saved here is whole"):
            return self._api.upload_folder(
                repo_id=self.name,
                folder_path=folder,
                path_in_repo=place,
                commit_message=message,
                revision=self._revision,
                ignore_patterns=ignored,
                delete_patterns=replaced,
            )


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Those of the client, its HTTP library and its uploader have no common base.
        if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403):
            reason = (
                "access was denied. Run `hf auth login` or set hub_token, with a token that may write there."
            )
        else:
            reason = " ".join(str(error).split())
        raise BurnishError(f"{what}: {reason}") from error
