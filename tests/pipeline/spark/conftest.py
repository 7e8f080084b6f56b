import pytest

pytest.importorskip("pyspark")

from molehill.config.models import SparkSettings
from molehill.pipeline.spark import get_spark_context
from support.agent import generate_organization
from support.spark_cluster import FAST_START_JAVA_OPTIONS, configure_event_log


@pytest.fixture(scope="session")
def event_log_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("spark") / "log"


@pytest.fixture(scope="session")
def spark_settings(event_log_directory):
    """The settings for the local Spark context that all tests share."""
    conf = {"spark.driver.extraJavaOptions": FAST_START_JAVA_OPTIONS, **configure_event_log(event_log_directory)}
    overrides = {"engine": "spark", "spark": SparkSettings(master="local[2]", conf=conf)}
    yield overrides
    get_spark_context(overrides["spark"]).stop()


@pytest.fixture(scope="session")
def synthetic_dataset(tmp_path_factory):
    """The path of a Parquet file of synthetic events in several row groups, and the matching `people` settings."""
    directory = tmp_path_factory.mktemp("company")
    generate_organization().events.write_parquet(directory / "events.parquet", row_group_size=20_000)
    generate_organization().directory.write_csv(directory / "directory.csv")
    return directory / "events.parquet", {"directory": {"path": str(directory / "directory.csv")}}
