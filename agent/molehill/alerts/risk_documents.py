"""The documents of the risk and people indices, built for many rows at once."""

import polars as pl

from molehill.documents import DOCUMENT_FORMAT, ECS_VERSION, truncate_column
from molehill.identity.resolver import get_domain_at
from molehill.signals.usage_profiles import MIN_PROFILE_DAYS
from molehill.times import HOUR

MATURE_DAYS = 20
UNBOUNDED_COLUMNS = {"user.name", "user.domain", "molehill.person"}  # risk columns with text from logs


def build_risk_table(hours: pl.DataFrame, names: pl.DataFrame) -> pl.DataFrame:
    """Return scored `hours` with ECS column names, plus `days_of_history` for the people index."""
    end = pl.col("hour") + HOUR
    return hours.join(names, on="person", how="left", maintain_order="left").select(
        end.alias("@timestamp"),
        pl.col("name").alias("user.name"),
        get_domain_at(end).alias("user.domain"),
        pl.col("risk").alias("event.risk_score"),
        pl.col("person", "state", "signal", "days_of_history", "^status$").name.prefix("molehill."),
    )


def encode_risk_document(dataset: str, bundle: str) -> pl.Expr:
    """Return an expression that encodes a row of `build_risk_table` as a JSON document."""

    def select_field(field: str) -> pl.Expr:
        return truncate_column(field) if field in UNBOUNDED_COLUMNS else pl.col(field)

    def build_struct(prefix: str, *names: str, **constants: object) -> pl.Expr:
        fields = (select_field(f"{prefix}.{name}").alias(name) for name in names)
        return pl.struct(*fields, *(pl.lit(value).alias(name) for name, value in constants.items())).alias(prefix)

    days = pl.col("molehill.days_of_history")
    molehill_fields = build_struct("molehill", "person", "state", "signal", format=DOCUMENT_FORMAT, bundle=bundle)
    # Only some escalation policies produce a status column.
    molehill_fields = molehill_fields.struct.with_fields(pl.col(r"^molehill\.status$").name.map(lambda _: "status"))
    if dataset == "people":
        maturity = (
            pl.when(days < MIN_PROFILE_DAYS).then(pl.lit("new")).when(days < MATURE_DAYS).then(pl.lit("learning"))
        )
        molehill_fields = molehill_fields.struct.with_fields(
            days_of_history=days, maturity=maturity.otherwise(pl.lit("mature"))
        )
    return pl.struct(
        pl.col("@timestamp").dt.strftime("%Y-%m-%dT%H:%M:%SZ"),
        build_struct("ecs", version=ECS_VERSION),
        build_struct(
            "event",
            "risk_score",
            kind="state" if dataset == "people" else "metric",
            module="molehill",
            dataset=f"molehill.{dataset}",
        ),
        build_struct("user", "name", "domain"),
        molehill_fields,
    ).struct.json_encode()
