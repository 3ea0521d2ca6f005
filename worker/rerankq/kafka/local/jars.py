"""Fetches Kafka's pinned jars from Maven Central into the user's cache."""

import hashlib
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from jgo.maven import MavenContext
from platformdirs import user_cache_path
from rich.console import Console
from rich.progress import track

from rerankq.errors import BrokerError
from rerankq.logs import log


@dataclass(frozen=True)
class Jar:
    coordinates: str
    sha256: str

    @property
    def filename(self) -> str:
        _group, artifact, version = self.coordinates.split(":")
        return f"{artifact}-{version}.jar"

    def is_intact(self, path: Path) -> bool:
        return path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == self.sha256


def pinned_jars() -> list[Jar]:
    lines = (files(__package__) / "jars.lock").read_text().splitlines()
    return [Jar(*line.split()) for line in lines if not line.startswith("#")]


def fetch(jars: list[Jar], folder: Path | None = None) -> list[Path]:
    """Return the jars' paths, first downloading any that are missing or damaged. Blocks."""
    folder = folder or user_cache_path("rerankq") / "jars"
    if missing := [jar for jar in jars if not jar.is_intact(folder / jar.filename)]:
        folder.mkdir(parents=True, exist_ok=True)
        # Only verified files are renamed into place, so an interrupted or concurrent fetch does no harm.
        with tempfile.TemporaryDirectory(dir=folder) as staging:
            _download(missing, Path(staging), folder)
    return [folder / jar.filename for jar in jars]


def _download(jars: list[Jar], staging: Path, folder: Path) -> None:
    console = Console(stderr=True)
    console.print(f"Fetching Apache Kafka from Maven Central, once: {len(jars)} jars")
    if mvn := shutil.which("mvn"):
        with console.status("Resolving with mvn, which knows your mirror"):
            _resolve_with_mvn(mvn, jars, staging)
    maven = MavenContext(repo_cache=staging, timeout=60)
    for jar in track(jars, description="Downloading and verifying", console=console):
        try:
            path = maven.create_dependency(jar.coordinates).artifact.resolve()
        except (OSError, RuntimeError) as error:
            raise BrokerError(f"cannot download {jar.coordinates} from Maven Central: {error}") from error
        if not jar.is_intact(path):
            raise BrokerError(f"the download of {jar.coordinates} does not match its pinned SHA-256")
        path.replace(folder / jar.filename)


def _resolve_with_mvn(mvn: str, jars: list[Jar], staging: Path) -> None:
    """Fill `staging` in the layout of a Maven repository, where jgo looks before it downloads."""
    dependency = (
        "<dependency><groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version></dependency>"
    )
    dependencies = "".join(dependency.format(*jar.coordinates.split(":")) for jar in jars)
    (staging / "pom.xml").write_text(
        "<project><modelVersion>4.0.0</modelVersion><groupId>rerankq</groupId><artifactId>broker</artifactId>"
        f"<version>1</version><dependencies>{dependencies}</dependencies></project>"
    )
    options = ["-DexcludeTransitive", "-Dmdep.useRepositoryLayout", f"-DoutputDirectory={staging}"]
    command = [mvn, "--batch-mode", "--quiet", "dependency:copy-dependencies", *options]
    if status := subprocess.run(command, cwd=staging, capture_output=True, check=False).returncode:
        log.warning("mvn failed; downloading directly", status=status)
