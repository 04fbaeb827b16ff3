"""What one engine may use."""

from collections.abc import Mapping
from typing import Any, Literal, Self

import joblib
import pydantic
from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt

from cgen.core.request import first_problem
from cgen.errors import ModelError


class Limits(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    max_context: PositiveInt | None = None  # tokens in one request; by default the model's own, or what the cache holds
    kv_memory: PositiveInt | None = None  # bytes; by default a share of the free memory
    prefix_cache_tokens: PositiveInt = 8192
    disk_prefixes: Literal["none", "tools", "system"] = "tools"  # how much of a prompt's start may be kept on disk
    threads: PositiveInt | None = None  # by default one for each physical core that the process may use
    max_batch: PositiveInt = 32
    max_queue: NonNegativeInt = 256  # requests that may wait, beyond `max_batch`

    @property
    def num_threads(self) -> int:
        return self.threads or joblib.cpu_count(only_physical_cores=True)

    @property
    def max_jobs(self) -> int:
        return self.max_batch + self.max_queue

    def context_within(self, most: int) -> int:
        return min(most, self.max_context or most)

    @classmethod
    def parse(cls, limits: Mapping[str, Any]) -> Self:
        if unknown := [name for name in limits if name not in cls.model_fields]:
            raise ModelError(f"{unknown[0]}: unknown setting; the limits are {', '.join(cls.model_fields)}")
        try:
            return cls(**{name: value for name, value in limits.items() if value is not None})
        except pydantic.ValidationError as error:
            raise ModelError(first_problem(error)) from None
