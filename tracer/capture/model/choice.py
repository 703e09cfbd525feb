"""The base of the model's enums."""

import enum
from typing import Any


class Choice(enum.StrEnum):
    """An enum whose value is its name in a capture file. Such a value never changes."""

    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[Any]) -> str:
        return name.lower().replace("_", "-")
