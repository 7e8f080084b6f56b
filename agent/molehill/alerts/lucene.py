"""Build Lucene queries, and from the source profiles those that match the events of given accounts.

None represents a query that matches nothing.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from itertools import starmap
from typing import NamedTuple

from molehill.sources.normalize import EMPTY_VALUES
from molehill.sources.profiles import FALLBACK_PROFILE, SOURCE_FIELDS, TIME_FIELD, UNNAMED_SOURCE, Profile, Profiles
from molehill.sources.rules import ANY_VALUE, Rule, ValueSpec

Query = str | None

MAX_LISTED_TERMS, MAX_REGEX_TERM_LENGTH = 4, 160
TOKEN_PATTERN = re.compile(r'\\.|"(?:\\.|[^"\\])*"|/(?:\\.|[^/\\])*/| AND NOT ')

SYSTEM_ACCOUNTS = ("SYSTEM", "root", "LOCAL SERVICE", "NETWORK SERVICE")
SYSTEM_SIDS = ("S-1-5-18", "S-1-5-19", "S-1-5-20")
EVENT_CODE_FIELD = "event.code"
TRANSFORM_GLOBS = {"address": "*@*", "sid": "S-1-*"}  # a field that does not match counts as empty


def quote_phrase(text: str) -> str:
    """Quote `text` as a phrase. Unprintable characters become Unicode escapes, so that they survive a paste."""
    escaped = re.sub(r'["\\]', r"\\\g<0>", text)
    return (
        '"'
        + "".join(character if character.isprintable() else _escape_unicode(character) for character in escaped)
        + '"'
    )


def _escape_unicode(character: str) -> str:
    return "".join(f"\\u{unit}" for unit in character.encode("utf-16-be").hex(" ", 2).split())


def translate_glob(pattern: str) -> str:
    """Translate a profile's glob `pattern`, in which `*` and `?` are wildcards.

    Any wildcard but a prefix becomes a regular expression: before Elasticsearch 9.4 it fails on a `constant_keyword`
    field, which is how Fleet maps the dataset and module.
    """
    if not set("*?") & set(pattern):
        return quote_phrase(pattern)
    if re.fullmatch(r"[^*?]*\*", pattern):
        return re.sub(r"[^\w.*]", r"\\\g<0>", pattern)
    return f"/{''.join(map(_translate_character, pattern))}/"


def _translate_character(character: str) -> str:
    """Return the regular expression for one character of a pattern, in either letter case as profiles match it."""
    if character.isascii() and character.isalpha():
        return f"[{character.lower()}{character.upper()}]"
    return {"*": ".*", "?": "."}.get(character) or _escape_regex(character)


def _escape_regex(text: str) -> str:
    """A backslash goes in brackets, since before the closing slash the parser would take it for that slash's escape."""
    return re.sub(r"\W", r"\\\g<0>", text).replace("\\\\", "[\\\\]")


def match_terms(field: str, terms: Iterable[str]) -> Query:
    return f"{field}:{disjunction}" if (disjunction := any_of(terms)) else None


def match_strings(field: str, texts: Collection[str]) -> Query:
    """Match any of `texts` in `field`, packing many into regular expressions.

    A server allows 1,024 clauses, and a regular expression of up to 1,000 characters counts as one.
    """
    if len(texts) <= MAX_LISTED_TERMS:
        return match_terms(field, map(quote_phrase, texts))
    terms, patterns = [], [""]
    for text in texts:
        if not text.isprintable() or len(text) > MAX_REGEX_TERM_LENGTH:
            terms.append(quote_phrase(text))
            continue
        if len(patterns[-1]) > MAX_REGEX_TERM_LENGTH * 2:
            patterns.append("")
        patterns[-1] += "|" + _escape_regex(text)
    return match_terms(field, [*terms, *(f"/{pattern[1:]}/" for pattern in patterns if pattern)])


def match_host(field: str, host: str) -> Query:
    """Match `host` exactly and, if it is a short name, also in any letter case and with any domain."""
    is_short_name = re.fullmatch(r"[\w-]{1,63}", host, re.ASCII)
    patterns = [f"/{''.join(map(_translate_character, host))}(\\..*)?/"] if is_short_name else []
    return match_terms(field, [quote_phrase(host), *patterns])


def match_non_empty(field: str, empty_values: Iterable[str]) -> str:
    return f"{field}:(* {' '.join(f'-{quote_phrase(text)}' for text in empty_values)})"


def any_of(queries: Iterable[Query]) -> Query:
    clauses = list(dict.fromkeys(filter(None, queries)))
    return f"({' OR '.join(clauses)})" if len(clauses) > 1 else next(iter(clauses), None)


def all_of(*queries: Query, exclude: Iterable[Query] = ()) -> Query:
    parts = [*filter(None, queries), *(f"NOT {query}" for query in exclude if query)]
    if not all(queries):
        return None
    return f"({' AND '.join(parts)})" if len(parts) > 1 else parts[0]


def minify_query(query: str) -> str:
    """Return the same query with `-` for each `AND NOT` outside phrases and regular expressions."""
    return TOKEN_PATTERN.sub(lambda token: " -" if token[0] == " AND NOT " else token[0], query)


def match_time_range(start: datetime, end: datetime) -> str:
    return f'{TIME_FIELD}:["{start.astimezone(UTC):%FT%TZ}" TO "{end.astimezone(UTC):%FT%TZ}"}}'


class ActorFields(NamedTuple):
    """The fields that identify an event's actor: the first of `values` that is not empty."""

    values: tuple[ValueSpec, ...]
    empty_values: tuple[str, ...]
    event_codes: tuple[str, ...]  # empty unless all of the codes are numeric


def match_actor(profiles: Profiles, activities: Collection[str], accounts: Collection[str]) -> Query:
    """Match events whose actor is one of `accounts`, in the sources that can produce `activities`."""
    profiles_by_actor = defaultdict(list)
    for profile in profiles:
        for actor in _iter_actor_fields(profile, activities):
            profiles_by_actor[actor].append(profile)
    clauses = []
    for actor, actor_profiles in sorted(profiles_by_actor.items(), key=lambda item: not _has_fallback(item[1])):
        conditions = [
            *([match_terms(EVENT_CODE_FIELD, actor.event_codes)] if actor.event_codes else []),
            _match_first_value(actor.values, actor.empty_values, accounts),
        ]
        if _has_fallback(actor_profiles):
            names = {profile.name for profile in actor_profiles}
            clauses.append(all_of(*conditions, exclude=[_match_datasets(p for p in profiles if p.name not in names)]))
        else:
            clauses.append(all_of(_match_datasets(actor_profiles), *conditions))
    return any_of(clauses)


def match_accounts(profiles: Profiles, activities: Collection[str], accounts: Collection[str]) -> Query:
    """Match events with one of `accounts` in any actor field. The query is much shorter than `match_actor`'s.

    Field precedence is ignored, so it can also match events in which the account is the target.
    """
    values = [
        value for profile in profiles for actor in _iter_actor_fields(profile, activities) for value in actor.values
    ]
    pairs = dict.fromkeys(value.fields for value in values if value.separator == "\\" and len(value.fields) == 2)
    sids = {account for account in accounts if account.upper().startswith("S-1-")}
    qualified = {account for account in accounts if set("\\@") & set(account)}
    accounts_by_field = defaultdict[str, set[str]](set)
    for value in (value for value in values if value.fields not in pairs):
        for field in value.fields:
            candidates = [account for account in accounts if "@" in account or not field.endswith("email")]
            accounts_by_field[field] |= set(_filter_accounts(value, candidates)) - (
                set() if field.lower().endswith("id") else sids
            )
    accounts_by_field |= {name: qualified for _, name in pairs}
    domains = sorted({account.split("\\")[0] for account in accounts if "\\" in account})
    names = sorted({account.split("\\", 1)[-1] for account in accounts if "@" not in account} - sids)
    domain_queries = (
        all_of(match_strings(name, names), exclude=[match_non_empty(domain, (*EMPTY_VALUES, *domains))])
        for domain, name in pairs
    )
    return any_of(
        [*(match_strings(field, sorted(texts)) for field, texts in accounts_by_field.items()), *domain_queries]
    )


def narrow_profiles(profiles: Profiles, sources: Collection[str]) -> Profiles:
    """Return the profiles that read these sources, each with those sources in place of its dataset patterns."""
    datasets = defaultdict(list)
    for source in sorted(sources):
        datasets[profiles.get_for_source(source).name].append(source)
    narrowed = {
        profile.name: replace(profile, spec=profile.spec.model_copy(update={"datasets": datasets[profile.name]}))
        for profile in profiles
        if profile.name in datasets
    }
    return replace(profiles, by_name=narrowed)


def match_sources(profiles: Profiles) -> Query:
    """Match events of the sources in `profiles`, which come from `narrow_profiles`."""
    names = [name for profile in profiles for name in profile.spec.datasets]
    unnamed = all_of("*:*", exclude=[f"{field}:*" for field in SOURCE_FIELDS]) if UNNAMED_SOURCE in names else None
    return any_of([_match_source_names([name for name in names if name != UNNAMED_SOURCE]), unnamed])


def get_host_attributed_activities(profiles: Profiles) -> set[str]:
    """Return the activities that can be attributed to the person logged on to the host."""
    return {rule.activity for profile in profiles for rule in profile.rules if rule.by_host and rule.activity}


def match_anonymous_events(profiles: Profiles, activities: Collection[str], hosts: Mapping[str, Query]) -> Query:
    """Match events with no account or a system account, on each of `hosts` within its time query."""
    rules = [rule for profile in profiles for rule in profile.rules if rule.by_host and rule.activity in activities]
    fields = dict.fromkeys(value.fields[0] for rule in rules for value in rule.host if value.fields)
    names = dict.fromkeys(value.fields[-1] for rule in rules for value in rule.account if value.fields)
    host_queries = (all_of(any_of(match_host(field, host) for field in fields), times) for host, times in hosts.items())
    sids = (value.fields[0] for rule in rules for value in rule.sid if value.fields)
    unnamed = all_of("*:*", exclude=[match_non_empty(name, (*EMPTY_VALUES, *SYSTEM_ACCOUNTS)) for name in names])
    return all_of(
        any_of(host_queries), any_of([unnamed, *(match_terms(sid, map(quote_phrase, SYSTEM_SIDS)) for sid in sids)])
    )


def match_activities(profile: Profile, activities: Collection[str], excluded: Collection[str]) -> Query:
    """Match the profile's events of `activities`, unless an earlier rule may map them to one of `excluded`."""

    def match_field(field: str, globs: list[str]) -> Query:
        return (
            match_non_empty(field, (*EMPTY_VALUES, *profile.spec.empty))
            if globs == ANY_VALUE
            else match_terms(field, map(translate_glob, globs))
        )

    def match_rules(rules: Iterable[Rule], activity_types: Collection[str]) -> Query:
        conditions = (condition for rule in rules if rule.activity in activity_types for condition in rule.when)
        return any_of(
            all_of(*starmap(match_field, condition.items())) if condition else "*:*" for condition in conditions
        )

    last_index = max((index for index, rule in enumerate(profile.rules) if rule.activity in activities), default=0)
    return all_of(
        _match_datasets([profile]),
        match_rules(profile.rules, activities),
        exclude=[match_rules(profile.rules[:last_index], excluded)],
    )


def _has_fallback(profiles: list[Profile]) -> bool:
    return any(profile.name == FALLBACK_PROFILE for profile in profiles)


def _iter_actor_fields(profile: Profile, activities: Collection[str]) -> Iterator[ActorFields]:
    rules = defaultdict(list)
    for rule in profile.rules:
        if rule.activity in activities:
            rules[*rule.account, *rule.sid].append(rule)
        elif (
            rule.use
            and profile.name != FALLBACK_PROFILE
            and not any(name in SOURCE_FIELDS for name, _ in rule.predicates)
        ):
            yield from _iter_actor_fields(profile.delegates[rule.use], activities)
    for values, actor_rules in rules.items():
        yield ActorFields(values, (*EMPTY_VALUES, *profile.spec.empty), _get_event_codes(actor_rules))


def _get_event_codes(rules: list[Rule]) -> tuple[str, ...]:
    codes = {code for rule in rules for condition in rule.when for code in condition.get(EVENT_CODE_FIELD, ["*"])}
    return tuple(sorted(codes)) if all(code.isdecimal() for code in codes) else ()


def _match_datasets(profiles: Iterable[Profile]) -> Query:
    return _match_source_names([name for profile in profiles for name in profile.spec.datasets])


def _match_source_names(names: Collection[str]) -> Query:
    """Match the source `names`. A Windows channel has upper-case letters, and a module name has no dot."""
    return any_of(
        [
            match_terms(r"\*.dataset", map(translate_glob, names)),
            match_terms("winlog.channel", (translate_glob(name) for name in names if not name.islower())),
            match_terms("event.module", (translate_glob(name) for name in names if name.islower() and "." not in name)),
        ]
    )


def _match_first_value(
    values: tuple[ValueSpec, ...], empty_values: tuple[str, ...], accounts: Collection[str]
) -> Query:
    """Match `accounts` in the first non-empty of `values`. A later field may name the target, not the actor."""
    if not values:
        return None
    value, fallback = values[0], _match_first_value(values[1:], empty_values, accounts)
    if value.constant is not None:
        return "*:*" if value.constant in accounts else None
    return any_of(
        [_match_value(value, accounts), all_of(fallback, exclude=[_match_present_value(value, empty_values)])]
    )


def _match_present_value(value: ValueSpec, empty_values: tuple[str, ...]) -> Query:
    if pattern := next((TRANSFORM_GLOBS[name] for name in value.transforms if name in TRANSFORM_GLOBS), None):
        return any_of(f"{name}:{translate_glob(pattern)}" for name in value.fields)
    return all_of(*(match_non_empty(name, empty_values) for name in value.fields))


def _match_value(value: ValueSpec, accounts: Collection[str]) -> Query:
    accounts = _filter_accounts(value, accounts)
    if value.separator != "\\" or len(value.fields) == 1:
        return any_of(match_strings(field, accounts) for field in value.fields)
    domain, name = value.fields
    names = defaultdict(list)
    for account_domain, account_name in (account.split("\\", 1) for account in accounts if "\\" in account):
        names[account_domain].append(account_name)
    split_queries = (
        all_of(f"{domain}:{quote_phrase(account_domain)}", match_strings(name, account_name))
        for account_domain, account_name in names.items()
    )
    return any_of([*split_queries, match_strings(name, [account for account in accounts if set("\\@") & set(account)])])


def _filter_accounts(value: ValueSpec, accounts: Collection[str]) -> Collection[str]:
    """Return the `accounts` that the transforms of `value` can produce."""
    if "sid" in value.transforms:
        accounts = [account for account in accounts if account.upper().startswith("S-1-")]
    if "address" in value.transforms:
        accounts = [account for account in accounts if "@" in account]
    return accounts
