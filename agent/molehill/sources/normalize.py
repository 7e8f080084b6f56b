"""Normalize flattened events to activity, using the profile of each event's source."""

from collections.abc import Iterator, Sequence

import polars as pl

from molehill.activity import (
    ACCEPTED,
    ACTIVITY_SCHEMA,
    EVENT_COUNTS_SCHEMA,
    INVALID_SIZE,
    SCORED_OUTCOMES,
    TIME_DTYPE,
    ActivityBatch,
)
from molehill.sources.flatten import OBJECT_MARKER
from molehill.sources.lengths import MAX_BYTES, limit_lengths, shorten_column
from molehill.sources.profiles import FALLBACK_PROFILE, SOURCE_FIELDS, TIME_FIELD, UNNAMED_SOURCE, Profile, Profiles
from molehill.sources.rules import (
    ANY_VALUE,
    TEXT_COLUMNS,
    VALUE_SEPARATOR,
    Rule,
    ValueSpec,
    get_first_value,
    match_globs,
)
from molehill.sources.timestamps import parse_event_times
from molehill.url_categories.categories import PAGE_COLUMN, build_page_input
from molehill.url_categories.classifier import UrlClassifier
from molehill.url_categories.protected import PROTECTED_LABEL, TRANSFER_ACTIVITIES

NO_TIME = "no readable time"
NO_RULE = "not a kind of event that Molehill uses"
NO_ACCOUNT = "names no account"
EMPTY_VALUES = ("", "-")
MAX_EVENT_BYTES = 2**44  # 16 TiB in one event; a larger size is an error in the source
INVALID_SUFFIX = " is invalid"  # with a byte field's name, the column that flags its invalid values
SYSTEM_ACCOUNT_PATTERN = r"(?i)^(.*\\)?(system|root|local service|network service|S-1-5-(18|19|20))$"


def normalize_events(events: pl.DataFrame, profiles: Profiles) -> ActivityBatch:
    """Return the activity of `events`, and event counts that include each event once.

    `events` has a column for each dotted field, scalar or list. The optional `_count` is the number of events that a
    row represents, with their byte fields summed. The optional `_arrived` is their ingest time.
    """
    if events.is_empty():
        return ActivityBatch.concat([])
    times = parse_event_times(events.get_column(TIME_FIELD, default=pl.repeat(None, events.height, eager=True)))
    sources = [get_first_value(to_text(events[name])) for name in SOURCE_FIELDS if name in events]
    events = events.with_columns(
        _time=times,
        _source=pl.coalesce(*sources, pl.lit(UNNAMED_SOURCE)),
        _count=pl.col("_count").cast(pl.Int64).fill_null(1) if "_count" in events else pl.lit(1, pl.Int64),
        _arrived=pl.col("_arrived").cast(TIME_DTYPE) if "_arrived" in events else pl.lit(None, TIME_DTYPE),
    ).with_columns(pl.coalesce("_arrived", "_time").dt.truncate("1h"))
    events = events.with_columns(shorten_column(events["_source"], MAX_BYTES["source"]))
    profile_by_source = {source: profiles.get_for_source(source).name for source in events["_source"].unique()}
    parts: list[pl.DataFrame] = []
    for name in sorted(set(profile_by_source.values())):
        profile_sources = [source for source, profile_name in profile_by_source.items() if profile_name == name]
        rows = (
            events
            if len(profile_sources) == len(profile_by_source)
            else events.filter(pl.col("_source").is_in(profile_sources))
        )
        parts += _apply_profile(profiles.by_name[name], rows)
    return _build_batch(pl.concat(parts))


def to_text(field: pl.Series, empty_values: Sequence[str] = ()) -> pl.Expr:
    """Return `field` as one string: null if it is empty, sorted and joined if it is multivalued."""

    def clean(value: pl.Expr, dtype: pl.DataType) -> pl.Expr:
        text = value.cast(pl.String)
        text = text.str.strip_suffix(".0") if dtype.is_float() else text
        return pl.when(~text.is_in([*EMPTY_VALUES, OBJECT_MARKER, *empty_values])).then(text)

    column = pl.col(field.name)
    if not isinstance(field.dtype, pl.List):
        return clean(column, field.dtype)
    dtype = field.dtype.inner if isinstance(field.dtype.inner, pl.DataType) else field.dtype.inner()
    if not _is_multivalued(field):
        return clean(column.list.first(), dtype)
    values = column.list.eval(clean(pl.element(), dtype)).list.drop_nulls()
    return values.list.unique().list.sort().list.join(VALUE_SEPARATOR).replace("", None)


def to_byte_columns(field: pl.Series) -> pl.Expr:
    """Return two columns: the sum of the field's valid sizes, and a flag for whether it has an invalid one.

    A server gives 0 as the sum of nothing, so 0 counts as empty.
    """

    def parse_size(value: pl.Expr) -> pl.Expr:
        size = value.cast(pl.Float64, strict=False)
        return pl.when(size.is_between(0, MAX_EVENT_BYTES)).then(size.floor())

    def is_invalid(value: pl.Expr) -> pl.Expr:
        is_present = value.is_not_null() if is_numeric else ~value.cast(pl.String).is_in(EMPTY_VALUES)
        return is_present & parse_size(value).is_null()

    column, is_numeric = pl.col(field.name), field.head(0).explode().dtype.is_numeric()
    if field.dtype == pl.List:
        total = column.list.eval(parse_size(pl.element())).list.sum()
        size = parse_size(total)
        invalid = column.list.eval(is_invalid(pl.element())).list.any() | (total > MAX_EVENT_BYTES)
    else:
        size, invalid = parse_size(column), is_invalid(column)
    size, invalid = size.cast(pl.Int64).replace(0, None), invalid.fill_null(False)
    return pl.struct(size.alias(field.name), invalid.alias(field.name + INVALID_SUFFIX)).struct.unnest()


def _build_batch(rows: pl.DataFrame) -> ActivityBatch:
    """Build a batch from activity `rows` that have an `outcome` column."""
    outcome = pl.when(pl.col("time").is_null()).then(pl.lit(NO_TIME)).otherwise("outcome")
    rows = rows.with_columns(outcome=outcome)
    event_counts = rows.group_by("arrived", "source", "outcome").agg(events=pl.col("count").sum())
    return ActivityBatch(
        rows.filter(pl.col("outcome").is_in(SCORED_OUTCOMES)).select(ACTIVITY_SCHEMA.names()),
        event_counts.select(EVENT_COUNTS_SCHEMA.names()),
    )


def _is_multivalued(field: pl.Series) -> bool:
    return field.dtype == pl.List and bool((field.list.len() > 1).any())


def _select_bytes(field: pl.Series, events: pl.DataFrame) -> pl.Expr:
    """Return the columns of `to_byte_columns`. Pre-aggregated events already have them."""
    flag = field.name + INVALID_SUFFIX
    return (
        pl.struct(pl.col(field.name).replace(0, None), flag).struct.unnest()
        if flag in events
        else to_byte_columns(field)
    )


def _apply_profile(profile: Profile, events: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """Yield activity rows with an `outcome`, for each rule of `profile` that matches some of `events`."""
    present_fields = [
        events[name] for name in profile.fields if name in events and events[name].null_count() < events.height
    ]
    text_fields = [field for field in present_fields if field.name not in profile.byte_fields]
    multivalued = {field.name for field in text_fields if _is_multivalued(field)}
    rows = events.select(
        "_time", "_source", "_count", "_arrived",
        *(to_text(field, profile.spec.empty) for field in text_fields),
        *(_select_bytes(field, events) for field in present_fields if field.name in profile.byte_fields),
    )  # fmt: skip
    rule_indices = _match_rules(profile.rules, rows)
    for rule_index in rule_indices.unique().sort():
        rule = profile.rules[rule_index] if rule_index < len(profile.rules) else Rule(skip=NO_RULE)
        if rule.use:
            yield from _apply_profile(profile.delegates[rule.use], events.filter(rule_indices == rule_index))
        else:
            matched_rows = rows.filter(rule_indices == rule_index)
            outcomes = _apply_rule(rule, matched_rows, multivalued)
            if rule.activity in TRANSFER_ACTIVITIES:
                outcomes = _mark_protected_transfers(outcomes, matched_rows, profile, multivalued)
            yield _label_visits(outcomes, matched_rows, profile.classifier) if rule.activity == "web" else outcomes


def _label_visits(visits: pl.DataFrame, event_fields: pl.DataFrame, classifier: UrlClassifier) -> pl.DataFrame:
    """Add site labels to `visits`. Skipped events are not classified, and page data is not returned."""
    site = pl.when(pl.col("outcome").is_in(SCORED_OUTCOMES), pl.col("time").is_not_null()).then("target")
    visits = visits.with_columns(site)
    if classifier.page_fields:
        fields = event_fields.select(
            pl.selectors.by_name(*classifier.page_fields, require_all=False), _site=visits["target"]
        )
        page = build_page_input(pl.col("_site"), fields.columns, classifier.settings.text_field)
        visits = visits.hstack(fields.select(page.alias(PAGE_COLUMN)))
    return classifier.label_visits(visits).drop(PAGE_COLUMN, strict=False)


def _mark_protected_transfers(
    transfers: pl.DataFrame, event_fields: pl.DataFrame, profile: Profile, multivalued: set[str]
) -> pl.DataFrame:
    """Convert transfers that would be protected as a visit or email to protected visits, which are never stored."""
    is_protected = pl.repeat(False, event_fields.height, eager=True)
    for rule in (rule for rule in profile.rules if rule.activity in ("web", "email_sent")):
        # In plain ECS the category may be that of a data-loss rule, such as "Health records".
        categories = rule.detail if rule.activity == "web" and profile.name != FALLBACK_PROFILE else []
        is_protected |= profile.classifier.is_protected(
            _coalesce_values(rule.target, event_fields, multivalued),
            _coalesce_values(categories, event_fields, multivalued),
        )
    visit = {"activity": "web", "target": None, "detail": PROTECTED_LABEL}
    return transfers.with_columns(
        pl.when(is_protected).then(pl.lit(value)).otherwise(name).alias(name) for name, value in visit.items()
    )


def _match_rules(rules: list[Rule], rows: pl.DataFrame) -> pl.Series:
    """Return the index of the first matching rule for each row, evaluated once per distinct predicate input."""
    predicates = [(name, globs) for rule in rules for name, globs in rule.predicates if name in rows]
    compared = {name for name, globs in predicates if globs != ANY_VALUE}
    presence_only = {name for name, _ in predicates} - compared
    keys = rows.select(
        pl.repeat(True, pl.len()).alias("_any"), *compared, *(pl.col(name).is_not_null() for name in presence_only)
    )

    def compile_conditions(conditions: list[dict[str, list[str]]]) -> list[pl.Expr]:
        return [
            pl.all_horizontal(
                "_any",
                *(
                    match_globs(pl.col(field), patterns) if field in compared else field
                    for field, patterns in condition.items()
                ),
            )
            for condition in conditions
            if all(name in keys for name in condition)
        ]

    branches = [
        pl.when(pl.any_horizontal(when), *(~exclusion for exclusion in compile_conditions(rule.unless))).then(
            rule_index
        )
        for rule_index, rule in enumerate(rules)
        if (when := compile_conditions(rule.when))
    ]
    rule_by_key = keys.unique().with_columns(_rule=pl.coalesce(*branches, len(rules)))
    return keys.join(rule_by_key, on=keys.columns, how="left", nulls_equal=True, maintain_order="left")["_rule"]


def _coalesce_values(values: list[ValueSpec], rows: pl.DataFrame, multivalued: set[str]) -> pl.Series:
    """Return the first non-empty of `values` for each row. Later values are evaluated only if needed."""
    result = pl.repeat(None, rows.height, dtype=pl.String, eager=True)
    for value in values:
        if result.has_nulls() and (text := value.to_expression(set(rows.columns), multivalued)) is not None:
            result = rows.select(pl.coalesce(result, text)).to_series()
    return result


def _apply_rule(rule: Rule, event_fields: pl.DataFrame, multivalued: set[str]) -> pl.DataFrame:
    """Return the activity columns and the `outcome` of the events that matched `rule`."""
    rows = event_fields.lazy().select(
        **{name: _coalesce_values(getattr(rule, name), event_fields, multivalued) for name in TEXT_COLUMNS},
        time="_time",
        activity=pl.lit(rule.activity, pl.String),
        bytes=pl.coalesce(*(name for name in rule.bytes if name in event_fields), pl.lit(0, pl.Int64)),
        has_invalid_size=pl.any_horizontal(
            False, *(name + INVALID_SUFFIX for name in rule.bytes if name in event_fields)
        ),
        count="_count",
        source="_source",
        arrived="_arrived",
    )
    rows = rows.with_columns(account=pl.coalesce("account", "sid"))
    is_attributable = pl.col("account").is_not_null()
    if rule.by_host:
        is_system = pl.any_horizontal(pl.col("account", "sid").str.contains(SYSTEM_ACCOUNT_PATTERN).fill_null(False))
        rows = rows.with_columns(pl.when(~is_system).then(pl.col("account", "sid")))
        is_attributable |= pl.col("host").is_not_null()
    scored_outcome = pl.when("has_invalid_size").then(pl.lit(INVALID_SIZE)).otherwise(pl.lit(ACCEPTED))
    outcome = (
        pl.lit(rule.skip) if rule.skip else pl.when(is_attributable).then(scored_outcome).otherwise(pl.lit(NO_ACCOUNT))
    )
    rows = rows.with_columns(inferred=pl.col("account").is_null(), outcome=outcome)
    return limit_lengths(rows.select(*ACTIVITY_SCHEMA, "outcome").collect())
