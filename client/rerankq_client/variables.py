"""Tells the RERANKQ_* variables that are settings from those of a container platform, and from mistakes."""

import os
import re
from collections.abc import Collection, Iterator, Mapping

from rerankq_client.errors import ConfigError, did_you_mean

PREFIX = "RERANKQ_"
# The commands read these, in place of their flags.
FLAG_VARIABLES = {"BOOTSTRAP_SERVERS", "CONFIG", "GPUS", "HTTP_PORT", "MODEL", "PROCESSES", "STORE"}

_SERVICE_ADDRESS = re.compile(r"_SERVICE_(HOST|PORT(_\w+)?)$|_PORT_\d+_(TCP|UDP|SCTP)(_\w+)?$")

Tables = Mapping[str, Collection[str]]
"""The keys of each table, in upper case."""


def is_service_variable(name: str) -> bool:
    """Whether Kubernetes or Docker set it, for a service or a linked container whose name starts as ours."""
    value = os.environ[name]
    linked_container, is_inherited, _ = name.partition("_ENV_")
    return bool(
        _SERVICE_ADDRESS.search(name)
        or (name.endswith("_PORT") and value.startswith(("tcp://", "udp://", "sctp://")))
        or (name.endswith("_NAME") and value.startswith("/"))
        or (is_inherited and f"{linked_container}_NAME" in os.environ)
    )


def check_variables(tables: Tables, named_tables: Tables, unread_tables: Collection[str]) -> None:
    """Raises for a variable that sets nothing. `named_tables` are those such as `[models.NAME]`."""
    for variable in sorted(name for name in os.environ if name.startswith(PREFIX)):
        name = variable.upper().removeprefix(PREFIX)
        is_for_others = name in FLAG_VARIABLES or name.partition("_")[0] in unread_tables
        if not (
            is_for_others or _is_setting(variable, tables, named_tables) or is_service_variable(variable)
        ):
            known = [*sorted(FLAG_VARIABLES), *_settings_like(name, tables, named_tables)]
            # RERANKQ_LOG_LEVEL lacks only its table.
            known = [each for each in known if each.endswith(f"__{name}")] or known
            hint = did_you_mean(name, known, PREFIX) or "unset it, or see docs/configuration.md"
            raise ConfigError(f"the variable {variable} is not a setting: {hint}")


def _is_setting(variable: str, tables: Tables, named_tables: Tables) -> bool:
    table, *path = variable.upper().removeprefix(PREFIX).split("__")
    if table in named_tables:
        # RERANKQ_MODELS__JUDGE holds JSON. RERANKQ_MODELS__JUDGE_DEVICE has lost an underscore.
        is_whole_table = len(path) == 1 and os.environ[variable].lstrip().startswith("{")
        return not path or is_whole_table or (len(path) > 1 and path[1] in named_tables[table])
    return table in tables and (not path or path[0] in tables[table])


def _settings_like(name: str, tables: Tables, named_tables: Tables) -> Iterator[str]:
    """Every setting's variable, with each run of words in `name` that may be a model's or pipeline's name."""
    for table, keys in tables.items():
        yield from (f"{table}__{key}" for key in keys)
    words = re.findall("[^_]+", name)
    for table, keys in named_tables.items():
        for end in range(2, len(words)):
            yield from (f"{table}__{'_'.join(words[1:end])}__{key}" for key in keys)
