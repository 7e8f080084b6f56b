"""Read files and directories of events into batches of activity."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import polars as pl
import structlog

from molehill.activity import ActivityBatch
from molehill.errors import InputError
from molehill.sources.duplicates import HashSet, drop_duplicates
from molehill.sources.files import cert
from molehill.sources.files.csv import CsvHeader, find_header, read_csv_events
from molehill.sources.files.json import read_json_events
from molehill.sources.files.parquet import read_parquet_events
from molehill.sources.files.streams import LINE_COLUMN, MAX_WARNINGS, LineErrors, normalize_file_name
from molehill.sources.flatten import batch_tables
from molehill.sources.normalize import normalize_events, to_byte_columns
from molehill.sources.profiles import ID_FIELD, TIME_FIELD, Profiles
from molehill.sources.timestamps import parse_event_times

MIN_EVENTS_PER_BUCKET = 2

CSV_SUFFIXES = (".csv", ".tsv")
EVENT_FILE_SUFFIXES = (".json", ".ndjson", ".jsonl", *CSV_SUFFIXES, ".parquet")
IGNORED_STEMS = ("answers", "ldap", "psychometric", "decoy_file")
EVENTS_PER_BATCH = 200_000

log = structlog.get_logger()


def read_paths(paths: Sequence[Path], profiles: Profiles, time_zone: str | None = None) -> Iterator[ActivityBatch]:
    """Yield the activity of `paths`, in batches of bounded size. `time_zone` applies to naive CSV timestamps."""
    seen_hashes = HashSet()
    for path in list_event_files(paths):
        yield from read_file(path, profiles, time_zone, seen_hashes=seen_hashes)


def read_file(
    path: Path,
    profiles: Profiles,
    time_zone: str | None,
    row_groups: range | None = None,
    *,
    pre_aggregate: bool = False,
    seen_hashes: HashSet | None = None,
) -> Iterator[ActivityBatch]:
    """Yield the activity of `path`, or only of its Parquet `row_groups`.

    `pre_aggregate` is faster, but may truncate times to the quarter hour. An event whose hash is in `seen_hashes` is
    counted as a duplicate; the other events' hashes are added to it.
    """
    line_errors, duplicates, seen_hashes = LineErrors(path), list[ActivityBatch](), seen_hashes or HashSet()

    def deduplicate(events: pl.DataFrame) -> pl.DataFrame:
        originals, batch = drop_duplicates(events, profiles, seen_hashes)
        duplicates.extend([batch] if len(batch.event_counts) else [])
        return originals

    blocks = (
        read_parquet_events(path, profiles.fields, row_groups)
        if row_groups
        else read_events(path, profiles, time_zone, line_errors)
    )
    blocks = (deduplicate(_parse_time_field(events, line_errors)) for events in batch_tables(blocks, EVENTS_PER_BATCH))
    batches = aggregate_blocks(blocks, profiles) if pre_aggregate else blocks
    # Polars releases the GIL, so one batch is normalized while the next is read.
    with ThreadPoolExecutor(1) as executor:
        yield from executor.map(lambda events: normalize_events(events, profiles), batches, buffersize=1)
    yield from duplicates
    if line_errors.malformed_count:
        yield line_errors.to_batch()


def list_event_files(paths: Sequence[Path]) -> list[Path]:
    """Return the files in `paths` and the event files in its directories, without duplicates."""
    files_by_real_path: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise InputError(f"{path}: there is no such file or directory")
        files = list(_walk_directory(path)) if path.is_dir() else [path]
        if not files:
            raise InputError(f"{path}: it holds no file of events ({', '.join(EVENT_FILE_SUFFIXES)})")
        files_by_real_path |= {file.resolve(): file for file in files}
    return list(files_by_real_path.values())


def read_events(
    path: Path, profiles: Profiles, time_zone: str | None, line_errors: LineErrors
) -> Iterator[pl.DataFrame]:
    """Return the flattened events of `path`, with line numbers. A file with an unknown suffix is read as JSON."""
    suffix = normalize_file_name(path).suffix
    if suffix == ".parquet":
        return read_parquet_events(path, profiles.fields)
    if suffix not in CSV_SUFFIXES:
        return read_json_events(path, profiles.fields, line_errors)
    header = find_header(path, [*cert.CERT_COLUMNS, *profiles.fields])
    if header and TIME_FIELD in header.names:
        return read_csv_events(path, header, profiles, time_zone, line_errors)
    if header and cert.is_cert_header(header):
        site_settings = profiles.classifier.settings
        return cert.read_cert_events(
            path, header, line_errors, site_settings.text_field if site_settings.pages else None
        )
    raise InputError(
        f"{path}: it has no header with {TIME_FIELD}, or with CERT's date, user and pc{_describe_header(header)}"
    )


def aggregate_blocks(blocks: Iterable[pl.DataFrame], profiles: Profiles) -> Iterator[pl.DataFrame]:
    """Aggregate `blocks` by quarter hour. After a block with few repeated events, yield the rest unchanged."""
    blocks = iter(blocks)
    for events in blocks:
        yield (rows := aggregate_block(events, profiles))
        if len(rows) * MIN_EVENTS_PER_BUCKET > len(events):
            break
    yield from blocks


def aggregate_block(events: pl.DataFrame, profiles: Profiles) -> pl.DataFrame:
    """Return a row for each group of equal `events` in a quarter hour, with `_count` and summed byte fields."""
    if not any(ID_FIELD in profile.fields for profile in profiles):
        events = events.drop(ID_FIELD, strict=False)
    byte_fields = [name for name in profiles.byte_fields if name in events]
    list_fields = [name for name, dtype in events.schema.items() if dtype == pl.List and name not in byte_fields]
    events = events.drop(LINE_COLUMN).with_columns(
        pl.col(TIME_FIELD).dt.truncate("15m"),
        *(to_byte_columns(events[name]) for name in byte_fields),
        *(pl.col(name).list.first() for name in list_fields if not (events[name].list.len() > 1).any()),
    )
    # An event's size is its first non-null byte field, so a bucket's events must have the same null fields.
    keys = events.select(pl.exclude(byte_fields), pl.col(byte_fields).is_null().name.prefix("no "))
    # Grouping by a 64-bit hash is four times as fast, with a collision about once in a billion blocks.
    groups = events.select(pl.col(byte_fields), _key=keys.hash_rows()).with_row_index("_row").group_by("_key")
    sums = groups.agg(pl.col("_row").first(), pl.col(byte_fields).sum(), _count=pl.len())
    return events.drop(byte_fields)[sums["_row"]].hstack(sums.drop("_key", "_row"))


def _describe_header(header: CsvHeader | None) -> str:
    return f"; line {header.line_number} has {', '.join(header.names[:10])}" if header else ""


def _walk_directory(directory: Path) -> Iterator[Path]:
    for path in sorted(directory.iterdir()):
        name = normalize_file_name(path)
        if name.stem in IGNORED_STEMS or name.stem.startswith("."):
            continue
        if path.is_dir():
            yield from _walk_directory(path)
        elif name.suffix in CSV_SUFFIXES and name.stem not in cert.ACTIONS and not _has_event_header(path):
            log.warning(f"{path}: left out, since it has no column {TIME_FIELD}")
        elif name.suffix in EVENT_FILE_SUFFIXES:
            yield path


def _has_event_header(path: Path) -> bool:
    header = find_header(path, [TIME_FIELD, *cert.CERT_COLUMNS])
    return header is not None and (TIME_FIELD in header.names or cert.is_cert_header(header))


def _parse_time_field(events: pl.DataFrame, line_errors: LineErrors) -> pl.DataFrame:
    """Parse TIME_FIELD, and log the lines where it is invalid: the normalizer has no line numbers."""
    times = parse_event_times(events.get_column(TIME_FIELD, default=pl.repeat(None, events.height, eager=True)))
    for line in events[LINE_COLUMN].filter(times.is_null()).unique(maintain_order=True).head(MAX_WARNINGS + 1):
        line_errors.warn(line, "the event has no readable time")
    return events.with_columns(times.alias(TIME_FIELD))
