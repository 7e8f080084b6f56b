"""The typed config, from a YAML file and the environment."""

from molehill.config.loader import load_settings
from molehill.config.models import Settings

__all__ = ["Settings", "load_settings"]
