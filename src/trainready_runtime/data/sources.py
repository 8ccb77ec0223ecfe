"""Opens the data sources: files, folders and datasets on the Hugging Face Hub."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from trainready_runtime.core.errors import Failure, as_failure, describe
from trainready_runtime.core.settings import Settings
from trainready_runtime.data.arrow import read_dataset, read_parquet
from trainready_runtime.data.files import format_of, read_file
from trainready_runtime.data.folders import has_caption_files, has_card_with_configs, list_folder
from trainready_runtime.data.hub_images import cache_folders, downloader_beside
from trainready_runtime.data.image_columns import IMAGE_FILE
from trainready_runtime.data.reading import Part, ReadOptions
from trainready_runtime.data.records import Record, input_error, is_empty_row, quoted
from trainready_runtime.data.splits import Selection, named_exactly, parse_split, selected, splits_by_name
from trainready_runtime.data.workbooks import open_sheets

_SOURCE_HINT = (
    "give a .json, .jsonl, .csv, .tsv, .xlsx, .parquet, .txt or .md file, a folder, or a Hub dataset's name"
)
_METADATA_HINT = (
    "add a `metadata.csv` with the columns `file_name`, `question` and `answer`, "
    "or with `file_name` and `caption`"
)
_LOGIN_HINT = "log in with `trainready run -- hf auth login`, or set `HF_TOKEN`"
_READ_BY_DATASETS = (".arrow", ".zip", ".zst", ".zstd", ".bz2", ".xz", ".lz4", ".tar", ".xml")

Rows = Iterator[tuple[Part, Record]]


@dataclass(frozen=True)
class DataSource:
    name: str
    read: Callable[[Selection], Rows]
    splits: Sequence[str] | None = None  # None if it has no splits; then all of it is `train`
    has_subsets: bool = False
    is_local: bool = True


def read_sources(
    names: Sequence[str],
    settings: Settings,
    read_options: ReadOptions,
    scratch: Path,
    progress: Callable[[str], None],
    *,
    validation: bool = False,
    one_of_many: bool = False,
) -> list[Rows]:
    """Opens the sources, and returns an iterator over the rows of each.

    `--split` and `--subset` apply to each source that has any. That must be one of these, unless they are
    only `one_of_many`.
    """
    wanted = parse_split(settings.split or "train")
    opener = _Opener(settings, read_options, scratch)
    sources = []
    for text, name in zip(names, short_names(names), strict=True):
        progress(f"opening {name}")
        with _source_errors(name, local=Path(text).expanduser().exists()):
            sources.append(opener.open(text, name))
    if not (validation or one_of_many or read_options.legacy):
        _require_applicable(sources, wanted, settings)

    def rows_of(source: DataSource) -> Rows:
        selections = _selections(source, wanted, read_options, validation=validation)
        with _source_errors(source.name, local=source.is_local):
            for selection in selections:
                yield from source.read(selection)

    return [rows_of(source) for source in sources]


def has_several_tables(source: str) -> bool:
    return Path(source).expanduser().is_dir() or format_of(source) == "workbook"


def short_names(texts: Sequence[str]) -> list[str]:
    """Returns each source's file name, or its full path where two would have the same name."""
    paths = [Path(text).expanduser() for text in texts]
    names = [path.name if path.exists() else text for path, text in zip(paths, texts, strict=True)]
    return [name if names.count(name) == 1 else text for name, text in zip(names, texts, strict=True)]


def _require_applicable(sources: list[DataSource], wanted: list[Selection], settings: Settings) -> None:
    """Raises if `--split` or `--subset` applies to none of the sources."""
    names = quoted([source.name for source in sources])
    has = "has" if len(sources) == 1 else "have"
    if any(each.split != "train" for each in wanted) and all(source.splits is None for source in sources):
        hint = "leave out `--split`, or take a slice of the rows, as in `--split 'train[:100]'`"
        raise input_error(f"`--split {settings.split}` cannot apply, because {names} {has} no splits", hint)
    if settings.subset and not any(source.has_subsets for source in sources):
        cause = f"`--subset {settings.subset}` cannot apply, because {names} {has} no subsets"
        raise input_error(cause, "leave out `--subset`")


def _selections(
    source: DataSource, wanted: list[Selection], read_options: ReadOptions, *, validation: bool
) -> list[Selection]:
    """Chooses the splits to read from one source, and warns of those that are left out."""
    if source.splits is None:
        if validation or read_options.legacy:
            return [Selection("train")]
        if any(each.split != "train" for each in wanted):
            read_options.notice(f"`{source.name}` has no splits, so all of it was read")
            return [Selection("train")]
        return wanted
    held_out = [split for split in ("validation", "test") if split in source.splits]
    if validation and held_out and not read_options.legacy:
        wanted = [Selection(held_out[0])]
    chosen_splits = [each.split for each in wanted]
    for split in chosen_splits:
        if source.splits and split not in source.splits:
            hint = f"give `--split` one of: {', '.join(source.splits)}"
            raise input_error(f"`{source.name}` has no split `{split}`", hint)
    if others := [split for split in source.splits if split not in chosen_splits]:
        advice = "" if validation else "; `--split` chooses otherwise"
        choice = f"{quoted(chosen_splits)} was read, and not {quoted(others)}"
        read_options.notice(f"`{source.name}` is a dataset with splits: {choice}{advice}")
    return wanted


class _Opener:
    def __init__(self, settings: Settings, read_options: ReadOptions, scratch: Path) -> None:
        self._settings, self._read_options, self._scratch = settings, read_options, scratch

    def open(self, text: str, name: str) -> DataSource:
        path = Path(text).expanduser()
        if path.is_dir():
            return self._folder(path, name)
        if not path.is_file():
            if format_of(text) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", text):
                raise input_error(f"`{text}` does not exist", _SOURCE_HINT)
            return self._dataset(text, name, local=False)
        if IMAGE_FILE.search(path.name):
            raise input_error(
                f"{name} is an image, with no text to train on", f"give its folder, and {_METADATA_HINT}"
            )
        if not format_of(path.name):
            raise input_error(f"{name} is not in a supported format", _SOURCE_HINT)
        if format_of(path.name) == "workbook":
            return self._workbook(path, name)
        return DataSource(name, partial(selected, self._parts(path, name)))

    def _parts(self, path: Path, name: str) -> list[Part]:
        if format_of(name) == "workbook":
            return [
                replace(sheet, folder=path.parent)
                for sheet in open_sheets(path, name, self._read_options).values()
            ]
        reader = read_parquet if format_of(name) == "parquet" else read_file

        def read() -> Iterator[Record]:
            is_empty = True
            with _source_errors(name, local=True):
                for record in reader(path, name, self._read_options):
                    is_empty = is_empty and is_empty_row(record)
                    yield record
            if is_empty:
                self._read_options.notice(f"{name} holds no rows")

        return [Part(name, read, path.parent)]

    def _workbook(self, path: Path, name: str) -> DataSource:
        sheets = open_sheets(path, name, self._read_options, self._settings.subset)
        sheets = {title: replace(sheet, folder=path.parent) for title, sheet in sheets.items()}
        splits = splits_by_name(list(sheets), documents=False) if len(sheets) > 1 else {}
        if others := _without_split(list(sheets), splits):
            self._read_options.notice(
                f"{name}: the sheets {quoted(others)} are in no split, and were skipped"
            )

        def read(selection: Selection) -> Rows:
            return selected([sheets[title] for title in splits.get(selection.split, sheets)], selection)

        return DataSource(name, read, list(splits) or None, has_subsets=True)

    def _folder(self, folder: Path, name: str) -> DataSource:
        if (folder / "state.json").is_file() or (folder / "dataset_dict.json").is_file():
            return self._saved_dataset(folder, name)
        if self._read_options.legacy or has_card_with_configs(folder):
            return self._dataset(str(folder), name, local=True)
        files, skipped = listing = list_folder(folder, self._settings.output)
        has_archives = any(file.lower().endswith(_READ_BY_DATASETS) for file in skipped)
        if has_archives and all(Path(file).stem.lower() in ("readme", "license") for file in files):
            return self._dataset(str(folder), name, local=True)
        if not files:
            found = f"only {quoted(skipped)}" if skipped else "nothing"
            hint = _METADATA_HINT if any(map(IMAGE_FILE.search, skipped)) else _SOURCE_HINT
            raise input_error(f"`{name}` has no data file: it holds {found}", hint)
        if has_caption_files(listing):
            self._read_options.notice(
                f"the text files in `{name}` are trained as raw text, without the images beside them; "
                f"to train on those, {_METADATA_HINT}"
            )
        splits = self._splits(files)
        for others, why in ((skipped, "not data"), (_without_split(files, splits), "in no split")):
            if others:
                self._read_options.notice(f"in `{name}`, skipped as {why}: {quoted(others)}")

        def read(selection: Selection) -> Rows:
            chosen = splits.get(selection.split, files)
            parts = [part for file in chosen for part in self._parts(folder / file, f"{name}/{file}")]
            return selected(parts, selection)

        return DataSource(name, read, list(splits) or None)

    def _splits(self, files: list[str]) -> dict[str, list[str]]:
        """Groups a folder's files by split. The result is empty if the folder has no splits."""
        documents = all(format_of(file) == "text" for file in files)
        splits = splits_by_name(files, documents=documents)
        if not self._settings.split:
            return splits if len(splits) > 1 else {}
        if splits or documents:
            return splits
        # `--split test` says that `test.csv` is a split, whatever other files there are.
        asked = {each.split: named_exactly(files, each.split) for each in parse_split(self._settings.split)}
        return asked if all(asked.values()) else {}

    def _saved_dataset(self, folder: Path, name: str) -> DataSource:
        """Opens a folder that `save_to_disk` wrote."""
        saved = _datasets().load_from_disk(str(folder))

        def read(selection: Selection) -> Rows:
            rows = saved[selection.split] if isinstance(saved, dict) else saved
            part = Part(name, partial(read_dataset, rows, name, self._read_options), folder)
            return selected([part], selection)

        return DataSource(name, read, list(saved) if isinstance(saved, dict) else None)

    def _dataset(self, source: str, name: str, *, local: bool) -> DataSource:
        """Opens a Hub dataset, or a folder whose files `datasets` finds."""
        datasets = _datasets()
        cache = str(self._scratch / "datasets") if local else None
        builder = datasets.load_dataset_builder(source, self._settings.subset, cache_dir=cache)
        # Offline, a prepared dataset is found in the cache without its files.
        files = {str(split): list(each) for split, each in (builder.config.data_files or {}).items()}

        def read(selection: Selection) -> Rows:
            # `datasets` would guess the types of JSON and CSV: `007` would become 7.
            own_formats = {"json", "csv", "tsv", "text"}
            if selection.is_slice:
                # A slice of text counts lines.
                own_formats = set() if self._read_options.legacy else own_formats - {"text"}
            chosen = files.get(selection.split, [])
            if chosen and all(format_of(file) in own_formats for file in chosen):
                return selected([self._download(file, name, local=local) for file in chosen], selection)
            builder.download_and_prepare()
            bounds = f"[{selection.start or ''}:{selection.stop or ''}]" if selection.is_slice else ""
            rows = builder.as_dataset(selection.split + bounds)
            read_rows = partial(read_dataset, rows, name, self._read_options)
            download = downloader_beside(chosen[0]) if chosen else None
            caches = (cache,) if cache else cache_folders()
            part = Part(name, read_rows, Path(source) if local else Path(), download, caches)
            return selected([part], Selection(selection.split))

        return DataSource(name, read, list(files), has_subsets=True, is_local=local)

    def _download(self, file: str, dataset: str, *, local: bool) -> Part:
        name = f"{dataset}/{Path(file).name}"

        def read() -> Iterator[Record]:
            return read_file(Path(_datasets().DownloadManager().download(file)), name, self._read_options)

        if local:
            return Part(name, read, Path(file).parent)
        return Part(name, read, download=downloader_beside(file))


def _without_split(names: list[str], splits: dict[str, list[str]]) -> list[str]:
    named = {name for each in splits.values() for name in each}
    return [name for name in names if name not in named] if splits else []


def _datasets() -> Any:
    import datasets  # type: ignore[import-untyped]

    datasets.disable_progress_bars()
    return datasets


@contextmanager
def _source_errors(name: str, *, local: bool) -> Iterator[None]:
    """Turns any error from reading a source into a `Failure` with a hint."""
    try:
        yield
    except Failure:
        raise
    except Exception as error:
        raise _as_source_error(name, error, local=local) from error


def _as_source_error(name: str, error: Exception, *, local: bool) -> Failure:
    failure = as_failure(error)
    if failure.blame == "machine":
        return failure
    if isinstance(error, ValueError) and re.search("Config name is missing|BuilderConfig", str(error)):
        listed = re.findall(r"\[(.*?)\]", str(error))[-1:]
        return input_error(
            f"`{name}` needs the name of one of its subsets", f"give `--subset` one of: {''.join(listed)}"
        )
    if local:
        return input_error(f"{name} cannot be read: {describe(error)}", _SOURCE_HINT)
    if "gated" in str(error):
        return input_error(f"`{name}` is gated", f"accept its terms on its Hub page, then {_LOGIN_HINT}")
    if type(error).__name__ == "DatasetNotFoundError":
        cause = f"`{name}` is not a file or folder, and the Hub does not have it or refuses it"
        return input_error(cause, f"check the name; for a private dataset, {_LOGIN_HINT}")
    if isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
        cause = f"`{name}` is not a file or folder, and could not be downloaded: {describe(error)}"
        return Failure(cause, blame="machine", hint="check the name, the network and `HF_HUB_OFFLINE`")
    return input_error(f"`{name}` cannot be loaded: {describe(error)}", _SOURCE_HINT)
