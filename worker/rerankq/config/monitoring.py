"""The settings for what a worker tells its operators."""

from pydantic import Field, NonNegativeInt

from rerankq.config.section import Section

WINNER_WINDOW_QUERIES = 5000


class MonitoringConfig(Section):
    result_logs_per_second: NonNegativeInt = 50
    suspicious_wins: int = Field(default=50, ge=2, le=WINNER_WINDOW_QUERIES)
    tracing: bool = False
