"""Identifies a model as it is prompted, for cached scores and for calibrations."""

import orjson

from rerankq.prompt_formats import PromptFormat


def fingerprint(form: PromptFormat, *identity: object) -> str:
    """Calibration files hold a digest of this, so it may change between releases only where scores do."""
    parts = [form.model_dump(mode="json", exclude_defaults=True), *identity]
    return orjson.dumps(parts, default=str, option=orjson.OPT_SORT_KEYS).decode()
