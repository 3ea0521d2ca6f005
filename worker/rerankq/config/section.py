"""The base of every table in the configuration file."""

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    def _refuse(self, keys: set[str], where: str) -> None:
        """A key that would have no effect is a mistake, like an unknown one."""
        for key in sorted(keys):
            if getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"'{key}' does not apply to {where}")
