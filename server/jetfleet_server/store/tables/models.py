"""The tables of model versions."""

from datetime import datetime

from sqlalchemy import JSON, Index
from sqlmodel import Field

from jetfleet_protocol.manifest import Manifest
from jetfleet_server.intake.operator_table import Survey
from jetfleet_server.schemas.accuracy import Evaluation, SetFacts
from jetfleet_server.store.tables.base import RISING_IDS, Table, Utc, now


class ModelVersion(Table, table=True):
    __table_args__ = (Index("one_of_each_version", "name", "version", unique=True), RISING_IDS)

    id: int = Field(default=None, primary_key=True)
    name: str
    version: int
    digest: str
    manifest_json: str
    survey_json: str
    warnings: list[str] = Field(sa_type=JSON)
    note: str = ""
    pruned: bool = False
    has_files: bool = True  # False for one adopted from devices, until it is pushed again
    created_at: datetime = Field(default_factory=now, sa_type=Utc)

    def manifest(self) -> Manifest:
        return Manifest.model_validate_json(self.manifest_json)

    def survey(self) -> Survey:
        return Survey.model_validate_json(self.survey_json)


class ModelFile(Table, table=True):
    sha256: str = Field(primary_key=True)
    version_id: int = Field(primary_key=True, foreign_key="modelversion.id")


class TestSet(Table, table=True):
    __table_args__ = RISING_IDS

    id: int = Field(default=None, primary_key=True)
    model: str = Field(index=True)
    current: bool = True  # any other waits for a pruning
    facts_json: str

    def facts(self) -> SetFacts:
        return SetFacts.model_validate_json(self.facts_json)


class Score(Table, table=True):
    test_set_id: int = Field(primary_key=True, foreign_key="testset.id")
    version_id: int = Field(primary_key=True, foreign_key="modelversion.id")
    evaluation_json: str

    def evaluation(self) -> Evaluation:
        return Evaluation.model_validate_json(self.evaluation_json)


class PictureScores(Table, table=True):
    """Each picture's own score by its name. They are many, and only a comparison reads them."""

    test_set_id: int = Field(primary_key=True, foreign_key="testset.id")
    version_id: int = Field(primary_key=True, foreign_key="modelversion.id")
    scores: dict[str, float] = Field(sa_type=JSON)
