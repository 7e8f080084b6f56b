"""The typed config: one model for each section, and `Settings`, which holds them all."""

import re
from datetime import date
from functools import cache
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import unquote
from zoneinfo import available_timezones

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    IPvAnyAddress,
    PositiveInt,
    SecretStr,
    field_validator,
    model_validator,
)

_AUTHORITY_PATTERN = re.compile(
    r"(?P<host>[\w.-]+|\[[0-9a-f:.]+\])(?P<port>:[0-9]{1,5})?(?:/|\s*\Z)", re.IGNORECASE | re.ASCII
)

_KIBANA_URL_PATTERN = re.compile(
    r"(https?://(?:[\w.-]+|\[[0-9a-f:.]+\])(?::([0-9]{1,5}))?(?:/[\w.~%@-]+)*?)"
    r"(?:/s/[\w-]+)?(?:/(?:app|login|spaces)(?:[/?#].*)?)?/*",
    re.IGNORECASE | re.ASCII,
)

SiteLabel = Literal["job_search", "file_sharing", "hacking_tools", "other"]


class ConfigSection(BaseModel):
    """A group of settings. An unknown key is rejected, since it is usually a typo."""

    model_config = ConfigDict(extra="forbid", frozen=True)


def split_credentials(url: str) -> tuple[str, str | None]:
    """Return `url` without its `user:password`, and that text if it has one.

    People do not percent-encode passwords, so `@` and `/` occur in passwords as well as in paths. The host is the
    candidate that most resembles one. ValueError is raised for a tie, as a wrong guess would leak the password.
    """
    scheme = match[0] if (match := re.match(r"\s*\w+://", url)) else ""
    remainder = url.removeprefix(scheme)
    starts = [0, *(separator.end() for separator in re.finditer("@", remainder))]
    starts = [start for start in starts if "/" not in remainder[:start].partition(":")[0]]  # no username has a slash
    ranks = {start: _rank_authority(remainder, start) for start in starts}
    best_rank = max(ranks.values())
    *tied, start = (start for start in starts if ranks[start] == best_rank)
    if tied and best_rank:
        raise ValueError("url has an @ that may end a password or belong to the path; write such an @ as %40, / as %2F")
    return (scheme.lstrip() + remainder[start:], remainder[: start - 1]) if start else (url, None)


def _rank_authority(text: str, start: int) -> int:
    """0 if no host begins at `start`; otherwise 1, plus 1 for a port and 1 for a qualified name or IP address."""
    if not (authority := _AUTHORITY_PATTERN.match(text, start)):
        return 0
    return 1 + bool(authority["port"]) + bool(re.search(r"[.:]|^localhost$", authority["host"]))


class ElasticsearchSettings(ConfigSection):
    model_config = ConfigDict(coerce_numbers_to_str=True, hide_input_in_errors=True)

    url: str | None = None
    cloud_id: str | None = None

    api_key: SecretStr | None = None
    api_key_file: Path | None = None
    username: str | None = None
    password: SecretStr | None = None
    password_file: Path | None = None

    ca_certs: Path | None = None
    client_cert: Path | None = None
    client_key: Path | None = None
    verify_certs: bool = True

    timeout_seconds: float = Field(120, gt=0, le=3600)
    retries: int = Field(5, ge=0, le=100)
    backoff_seconds: float = Field(1, ge=0, le=30)

    @model_validator(mode="before")
    @classmethod
    def _extract_url_credentials(cls, values: Any) -> Any:
        """Move credentials from `url` to `username` and `password`, so that `url` is safe to display."""
        url = values.get("url") if isinstance(values, dict) else None
        url, credentials = split_credentials(str(url))
        if credentials is None:
            return values
        username, _, password = credentials.partition(":")
        embedded = {"username": unquote(username), "password": unquote(password) or None}
        return {**embedded, **values, "url": url}


class BudgetSettings(ConfigSection):
    false_alerts_per_week: float = Field(0.5, gt=0, le=1000)
    per: Literal["1000_people", "company"] = "1000_people"
    daily_ceiling: int | None = Field(None, gt=0)

    def get_rate_per_person(self, person_count: int) -> float:
        """Return the allowed false alerts per person per week."""
        return self.false_alerts_per_week / (person_count if self.per == "company" else 1000)


class MethodSettings(ConfigSection):
    own_past: bool = True
    ignore_signals: tuple[str, ...] = ()
    traits: dict[Literal["profile", "psychometric"], Path] = Field(default_factory=dict)
    alpha: float = Field(0.7, ge=0, le=1)
    bottleneck: int = Field(16, ge=1, le=1024)


class EscalationSettings(ConfigSection):
    policy: Literal["accumulate", "consecutive"] = "accumulate"
    tau: float = Field(0.65, ge=0.25, lt=1)  # below watch, an alert would open no case
    k: int = Field(3, ge=1, le=100)
    gamma: float = Field(0.7, ge=0, lt=1)
    windows: int = Field(5, ge=1, le=100)


class FileSettings(ConfigSection):
    sensitive_paths: tuple[str, ...] = ()
    sensitive_labels: tuple[str, ...] = ("*confidential*", "*restricted*", "*secret*")
    decoys: tuple[str, ...] = ()


class RetentionSettings(ConfigSection):
    enabled: bool = True
    history_days: int = Field(180, ge=160, le=3660)  # baselines and training look back almost as far
    risk_days: int = Field(90, ge=14, le=400)  # an index a day, and a node holds 1,000 shards of all indices


class RetrainingSettings(ConfigSection):
    enabled: bool = True
    every_days: int = Field(7, ge=1, le=365)


class KibanaSettings(ConfigSection):
    model_config = ConfigDict(coerce_numbers_to_str=True, hide_input_in_errors=True)

    url: str | None = None
    space: str = Field("molehill", pattern=r"^[a-z0-9_-]+$")
    users: dict[str, Annotated[str, Field(pattern=r"\S")]] = Field(default_factory=dict)  # username or uid: account

    # Each overrides the setting of the same name under `elasticsearch`.
    api_key: SecretStr | None = None
    api_key_file: Path | None = None
    ca_certs: Path | None = None

    @property
    def alerts_index(self) -> str:
        """The index in which Elastic Security stores promoted alerts and their workflow status."""
        return f".alerts-security.alerts-{self.space}"

    @field_validator("url")
    @classmethod
    def _normalize_url(cls, url: str | None) -> str | None:
        """Strip the page from a `url` copied from a browser. Reject credentials: every alert links to `url`."""
        if not (url := (url or "").strip()):
            return None
        if (
            not (match := _KIBANA_URL_PATTERN.fullmatch(url))
            or int(match[2] or 0) > 65535
            or split_credentials(match[1])[1]
        ):
            raise ValueError("it must look like https://HOST:5601, with no user or password in it")
        return match[1]


class MonitoringSettings(ConfigSection):
    enabled: bool = True
    address: IPvAnyAddress = IPv4Address("127.0.0.1")
    port: int = Field(9478, ge=1, le=65535)


@cache
def _load_time_zones() -> dict[str, str]:
    return {zone.lower(): zone for zone in available_timezones() - {"localtime", "Factory"}}


def normalize_time_zone(name: str) -> str:
    """Return the canonical IANA name of the time zone `name`, which is case-insensitive."""
    if (zone := _load_time_zones().get(name.strip().lower())) is None:
        raise ValueError(f"{name!r} is not a time zone; use an IANA name such as Europe/Berlin")
    return zone


class DirectorySettings(ConfigSection):
    path: Path | None = None
    index: str | None = None
    columns: dict[str, str] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _require_path_or_index(self) -> Self:
        if (self.path is None) == (self.index is None):
            raise ValueError("give either path or index")
        return self


class ScopeSettings(ConfigSection):
    accounts: list[str] | None = None
    where: dict[str, list[str]] = Field(default_factory=dict)
    unless: dict[str, list[str]] = Field(default_factory=dict)
    since: date | None = None

    @property
    def includes_everyone(self) -> bool:
        """Whether people are monitored by default, because neither `accounts` nor `where` is set."""
        return self.accounts is None and not self.where


class PeopleSettings(ConfigSection):
    domains: list[str] = Field(default_factory=list)
    time_zone: Annotated[str, AfterValidator(normalize_time_zone)] = "UTC"
    aliases: dict[str, str] = Field(default_factory=dict)
    alias_file: Path | None = None
    ignore: list[str] = Field(default_factory=list)
    directory: DirectorySettings | None = None
    scope: ScopeSettings = ScopeSettings()
    session_hours: Annotated[int, Field(ge=0, le=24)] | None = None

    @model_validator(mode="after")
    def _require_directory_for_scope(self) -> Self:
        if (self.scope.where or self.scope.unless) and self.directory is None:
            raise ValueError("scope.where and scope.unless need a directory")
        return self


def normalize_destination(raw_input: str) -> str:
    """Return the site, mail domain or address in `raw_input`, without a scheme, wildcard or `www.`."""
    text = re.sub(r"^(\w+://|mailto:)|/+$", "", raw_input.strip().lower()).lstrip("*@.").rstrip(".")
    if not re.fullmatch(r"([^\s@/:;,*]+@)?[\w-]+(\.[\w-]+)*", text):
        raise ValueError(f"{raw_input!r} is not a site, mail domain or address; use union.example, without a path")
    return text.removeprefix("www.") if "@" not in text and text.count(".") > 1 else text


class PrivacySettings(ConfigSection):
    model_config = ConfigDict(coerce_numbers_to_str=True, hide_input_in_errors=True)

    pseudonyms: bool = False
    key: SecretStr | None = None
    key_file: Path | None = None
    protected: list[Annotated[str, AfterValidator(normalize_destination)]] = Field(default_factory=list)
    protected_categories: list[str] = Field(default_factory=list)

    @model_validator(mode="after")
    def _validate_key_options(self) -> Self:
        if self.key and self.key_file:
            raise ValueError("give either key or key_file")
        if (self.key or self.key_file) and "pseudonyms" not in self.model_fields_set:
            raise ValueError("a key alone does not enable pseudonyms; set pseudonyms to true")
        return self


class ReadingSettings(ConfigSection):
    profiles: Path | None = None
    csv_time_zone: Annotated[str, AfterValidator(normalize_time_zone)] | None = None
    aggregate: bool = True
    include_frozen: bool = False
    backfill_events_per_second: PositiveInt = 250_000


class SiteSettings(ConfigSection):
    model_config = ConfigDict(coerce_numbers_to_str=True, hide_input_in_errors=True)

    job_search: bool = False
    categories: dict[str, SiteLabel] = Field(default_factory=dict)

    model: str | None = None  # its name on the hub or, with `url`, on that server
    folder: Path | None = None
    url: str | None = None
    api_key: SecretStr | None = None
    api_key_file: Path | None = None
    timeout_seconds: float = Field(30, gt=0, le=600)

    pages: bool = False
    text_field: str = Field("http.response.body.content", pattern=r"^[@\w][\w.@-]*$")

    labels_per_cycle: PositiveInt = 5_000
    seconds_per_cycle: float = Field(120, gt=0, le=1800)

    @property
    def has_model(self) -> bool:
        return bool(self.model or self.folder)

    @field_validator("url")
    @classmethod
    def _normalize_llm_url(cls, url: str | None) -> str | None:
        """Reject credentials and queries, so that `url` is safe to display, and strip the endpoint path."""
        if url and not re.fullmatch(r"(?i)https?://[^\s/@?#]+(/[^\s@?#]*)?", url):
            raise ValueError("it must be like http://localhost:8080/v1, without credentials or query; use api_key")
        return url and url.rstrip("/").removesuffix("/chat/completions")

    @model_validator(mode="after")
    def _validate_model_options(self) -> Self:
        if self.folder and (self.model or self.url):
            raise ValueError("give either folder or model, and url only with model")
        if self.url and not self.model:
            raise ValueError("url needs model, the name that the server knows it by")
        if self.model and not self.url and not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", self.model):
            raise ValueError(f"model is {self.model!r}, which is not a hub model id; a path goes in folder")
        if self.pages and not self.has_model:
            raise ValueError("pages needs model or folder")
        if self.api_key and self.api_key_file:
            raise ValueError("give either api_key or api_key_file")
        return self


class SparkSettings(ConfigSection):
    """Under spark-submit, the spark-submit options apply instead."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    master: str = Field("local[*]", min_length=1)
    conf: dict[str, str | bool] = Field(default_factory=dict)

    @field_validator("master")
    @classmethod
    def _reject_spark_connect(cls, master: str) -> str:
        if master.strip().lower().startswith("sc:"):
            raise ValueError("Spark Connect has no SparkContext; use a master such as spark://HOST:7077 or yarn")
        return master


class Settings(ConfigSection):
    """All sections. Only `load_settings` reads the config file and the environment."""

    elasticsearch: ElasticsearchSettings = ElasticsearchSettings()
    indices: list[str] = Field(["logs-*"], min_length=1)
    kibana: KibanaSettings = KibanaSettings()
    data_dir: Path = Path("molehill-data")
    shadow: bool = False
    budget: BudgetSettings = BudgetSettings()
    detectors: list[str] = Field(["burst", "drift"], min_length=1)
    methods: MethodSettings = MethodSettings()
    escalation: EscalationSettings = EscalationSettings()
    labels: Path | None = None
    late_hours: int = Field(360, ge=1, le=720)
    reading: ReadingSettings = ReadingSettings()
    people: PeopleSettings = PeopleSettings()
    privacy: PrivacySettings = PrivacySettings()
    files: FileSettings = FileSettings()
    sites: SiteSettings = SiteSettings()
    retention: RetentionSettings = RetentionSettings()
    retraining: RetrainingSettings = RetrainingSettings()
    engine: Literal["embedded", "spark"] = "embedded"
    spark: SparkSettings = SparkSettings()
    monitoring: MonitoringSettings = MonitoringSettings()
