"""Bundles of trained detectors, as ONNX graphs with a manifest, and the registry of those that were activated."""

import hashlib
import re
import shutil
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Literal, Self

from pydantic import AwareDatetime, BaseModel, ValidationError

from molehill.atomic_write import atomic_write
from molehill.config.models import EscalationSettings, MethodSettings
from molehill.detectors.inputs import INPUTS
from molehill.detectors.onnx_model import Model
from molehill.errors import MolehillError
from molehill.signals.catalog import SIGNALS

GRAPH_NAMES = ("evidence", "calibration")


class DetectorSpec(BaseModel):
    """The name, input and properties of a detector, known before training."""

    name: str
    reads: str  # surprisal against the `recent` or `older` baseline, or the name of a learner's input
    half_life_days: float  # decay of evidence between days; 0 if days are scored independently
    supervised: bool = False
    ignores: list[str] = []  # signals that are masked in its input
    patterns: list[str] = []

    @property
    def is_learner(self) -> bool:
        return self.reads not in ("recent", "older")

    @property
    def baseline_name(self) -> str:
        """The baseline, `recent` or `older`, that the detector's alerts quote."""
        return "recent" if self.is_learner else self.reads


class DetectorManifest(DetectorSpec):
    """A fitted detector's record in manifest.json."""

    threshold: float
    sha256: dict[str, str]


class Manifest(BaseModel):
    format: Literal[1] = 1
    signals: list[str]
    trained_since: date
    calibrated_since: date
    trained_until: AwareDatetime
    people: int
    false_alerts_per_person_week: float
    detectors: list[DetectorManifest]
    escalation: EscalationSettings = EscalationSettings()
    options: MethodSettings = MethodSettings()
    drill_stories: list[str] = []  # the injected scenarios that its supervised detectors were trained on, if any


@dataclass(frozen=True)
class FittedDetector:
    manifest: DetectorManifest
    evidence: Model  # maps surprisal to evidence per signal, or a learner's samples to one level each
    calibration: Model  # maps accumulated evidence, or a level, to a score from 0 to 100, where 50 is the threshold

    @classmethod
    def from_models(cls, spec: DetectorSpec, threshold: float, evidence: Model, calibration: Model) -> Self:
        hashes = {"evidence": compute_sha256(evidence.content), "calibration": compute_sha256(calibration.content)}
        return cls(DetectorManifest(**spec.model_dump(), threshold=threshold, sha256=hashes), evidence, calibration)


@dataclass(frozen=True)
class Bundle:
    manifest: Manifest
    detectors: list[FittedDetector]

    @property
    def name(self) -> str:
        """The training time and manifest hash, with a suffix if the training labels were synthetic.

        Every alert and report includes this name.
        """
        manifest, suffix = self.manifest, "-drill-trained" * bool(self.manifest.drill_stories)
        return f"{manifest.trained_until:%Y%m%dT%H}-{compute_sha256(manifest.model_dump_json().encode())[:8]}{suffix}"

    def save(self, directory: Path) -> None:
        """Write the bundle to `directory`. The manifest is written last, so its presence marks a complete bundle."""
        for detector in self.detectors:
            for graph_name in GRAPH_NAMES:
                with atomic_write(directory / f"{detector.manifest.name}.{graph_name}.onnx") as temp_path:
                    temp_path.write_bytes(getattr(detector, graph_name).content)
        with atomic_write(directory / "manifest.json") as temp_path:
            temp_path.write_text(self.manifest.model_dump_json(indent=2) + "\n")

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Load the bundle in `directory`, and verify its hashes, signals and inputs."""

        def load_model(entry: DetectorManifest, graph_name: str) -> Model:
            content = (path := directory / f"{entry.name}.{graph_name}.onnx").read_bytes()
            if compute_sha256(content) != entry.sha256.get(graph_name):
                raise build_load_error(directory, f"{path.name} does not match its hash in the manifest")
            return Model(content)

        try:
            manifest = Manifest.model_validate_json((directory / "manifest.json").read_bytes())
            if manifest.signals != list(SIGNALS):
                raise build_load_error(directory, "it was trained on other signals than this release has")
            if unknown := [
                entry.name for entry in manifest.detectors if entry.is_learner and entry.reads not in INPUTS
            ]:
                raise build_load_error(directory, f"{unknown[0]} reads an input that this release lacks")
            return cls(
                manifest,
                [
                    FittedDetector(entry, *(load_model(entry, graph_name) for graph_name in GRAPH_NAMES))
                    for entry in manifest.detectors
                ],
            )
        except OSError as error:
            raise build_load_error(directory, f"{error.filename}: {error.strerror}") from error
        except ValidationError as error:
            detail = error.errors()[0]
            raise build_load_error(
                directory, f"manifest.json: {'.'.join(map(str, detail['loc']))} {detail['msg']}"
            ) from error


def compute_sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def build_load_error(directory: Path, reason: str) -> MolehillError:
    return MolehillError(f"The bundle {directory} is refused: {reason}. Run `molehill train`, or `molehill rollback`.")


@dataclass(frozen=True)
class BundleRegistry:
    directory: Path

    def list_names(self) -> list[str]:
        """Return the names of the bundles in order of activation, the active one last."""
        path = self.directory / "in-use.txt"
        return re.findall(r"[\w.-]+", path.read_text(errors="replace")) if path.exists() else []

    def load_active(self) -> Bundle | None:
        return Bundle.load(self.directory / names[-1]) if (names := self.list_names()) else None

    def activate(self, bundle: Bundle) -> None:
        """Save `bundle` and make it the active one."""
        bundle.save(self.directory / bundle.name)
        self._write_names([*(name for name in self.list_names() if name != bundle.name), bundle.name])

    def roll_back(self) -> Bundle:
        """Reactivate the previous bundle and return it. Change nothing if it fails to load."""
        if len(names := self.list_names()) < 2:
            raise MolehillError(f"{self.directory} holds no earlier bundle to go back to. Run `molehill train`.")
        previous = Bundle.load(self.directory / names[-2])
        self._write_names(names[:-1])
        return previous

    def prune(self, before: date) -> None:
        """Delete bundles trained before the day `before`, except the active one and the rollback target."""
        stored_names = (path.name for path in self.directory.glob("????????T??-????????*"))
        if expired := {name for name in stored_names if name < f"{before:%Y%m%d}"} - set(self.list_names()[-2:]):
            self._write_names([name for name in self.list_names() if name not in expired])
            for name in expired:
                shutil.rmtree(self.directory / name)

    def _write_names(self, names: list[str]) -> None:
        with atomic_write(self.directory / "in-use.txt") as temp_path:
            temp_path.write_text("".join(f"{name}\n" for name in names))
