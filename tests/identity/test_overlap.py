import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from molehill.identity.attribution import deduplicate_across_sources
from support.activity_rows import filter_and_resolve, load_organization, make_activity, make_table


def make_report(source, target, count=1, host=None, hour=0, account="al"):
    return make_activity(account, hour, source=source, target=target, count=count, host=host)


@pytest.mark.parametrize(
    ("activity_rows", "expected"),
    [
        ([make_report("a", "x"), make_report("b", "X", hour=0.1, account="CORP\\Al")], [("a", "x")]),
        ([make_report("a", "x", 2, "pc7"), make_report("b", "x", 3, "PC7.corp.example")], [("b", "x")]),
        ([make_report("a", None), make_report("b", "x")], [("b", "x")]),
        ([make_report("a", None, 3), make_report("b", "x", 2), make_report("b", "y", 2)], [("b", "x"), ("b", "y")]),
        ([make_report("a", None, 5), make_report("b", "x", 2), make_report("b", "y", 2)], [("a", None)]),
        ([make_report("a", "x", 1), make_report("a", "y", 9), make_report("b", "x", 4)], [("b", "x"), ("a", "y")]),
        ([make_report("a", "x"), make_report("b", "x", 2), make_report("c", "x", 3)], [("c", "x")]),
    ],
)
def test_an_activity_reported_by_several_sources_counts_once(activity_rows, expected):
    assert filter_and_resolve(load_organization(), activity_rows).select("source", "target").rows() == expected


@pytest.mark.parametrize(
    "activity_rows",
    [
        [make_report("a", "x"), make_report("b", "y")],
        [make_report("a", "x", host="pc7"), make_report("b", "x", host="pc8")],
        [make_report("a", "x"), make_report("b", "x", hour=0.25)],
        [make_report("a", "x"), make_report("b", "x", account="bo")],
        [make_report("a", "x"), make_report("a", None), make_report("a", "x", account="CORP\\al")],
    ],
)
def test_distinct_activities_and_rows_of_one_source_are_all_kept(activity_rows):
    assert filter_and_resolve(load_organization(), activity_rows).height == len(activity_rows)


def deduplicate(activity_rows):
    return deduplicate_across_sources(make_table(activity_rows).with_columns(person="account"))


def deduplicate_pairwise(counts):
    """Reference implementation that compares all pairs. `counts` maps (source, host, target) to a count."""

    def is_match(report, other):
        return report[0] != other[0] and all(
            None in pair or pair[0] == pair[1] for pair in zip(report[1:], other[1:], strict=True)
        )

    def get_drop_priority(report, other):
        other_count = sum(count for key, count in counts.items() if key[0] == other[0] and is_match(report, key))
        return other_count, report.count(None), report[0]

    def is_superseded(report, candidates):
        return any(
            is_match(report, other) and get_drop_priority(report, other) > get_drop_priority(other, report)
            for other in candidates
        )

    preferred = [report for report in counts if not is_superseded(report, counts)]
    return {report for report in counts if not is_superseded(report, preferred)}


REPORTS = st.tuples(st.sampled_from("abc"), st.sampled_from(["h", "i", None]), st.sampled_from(["x", "y", None]))


@given(st.dictionaries(REPORTS, st.integers(1, 4), min_size=2, max_size=10))
def test_the_result_equals_that_of_comparing_all_pairs(counts):
    deduplicated = deduplicate(
        [make_report(source, target, count, host) for (source, host, target), count in counts.items()]
    )
    assert set(deduplicated.select("source", "host", "target").rows()) == deduplicate_pairwise(counts)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (lambda n: make_report("a", None, host=f"h{n}"), lambda n: make_report("b", None, host=f"h{n}"), 30_000),
        (lambda n: make_report("a", None, host=f"h{n}"), lambda n: make_report("b", f"t{n}"), 30_000),
        (lambda n: make_report(f"a{n}", "x"), lambda n: make_report(f"b{n}", "x"), 1),
        (lambda n: make_report(f"a{n}", f"t{n}"), lambda n: make_report(f"b{n}", f"u{n}"), 60_000),
    ],
    ids=["hosts", "hosts against targets", "sources of one activity", "sources of distinct activities"],
)
def test_deduplication_does_not_materialize_all_pairs(first, second, expected):
    deduplicated = deduplicate([build(n) for n in range(30_000) for build in (first, second)])
    assert deduplicated.select(pl.col("count").sum()).item() == expected
