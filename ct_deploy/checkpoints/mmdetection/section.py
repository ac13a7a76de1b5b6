"""Typed reading of a parsed config."""

import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from ct_deploy.runtime.errors import DeployError


@dataclass(frozen=True)
class Section:
    """One `dict(...)` of a config. Its errors name the setting as the user would look for it."""

    path: str
    values: Mapping[str, Any]

    @property
    def kind(self) -> str:
        """The type's name. Configs that import their classes give whole paths, such as mmdet.models.CenterNet."""
        return re.sub(r"^(mmdet|mmcv|mmengine|torch)\.(\w+\.)*", "", self.get("type", str, ""))

    def get(self, key: str, kind: Any, default: Any = ...) -> Any:
        """The setting as `kind`. None counts as not set, and without a default that is an error."""
        value = self.values.get(key)
        if value is None:
            if default is ...:
                raise DeployError(f"its config lacks {self._name(key)}. Give the whole config with --config.")
            return default
        try:
            return msgspec.convert(value, kind)
        except msgspec.ValidationError as error:
            raise self.unsupported(key) from error

    def section(self, key: str, default: Any = ...) -> "Section":
        return Section(self._name(key), self.get(key, dict[str, Any], default))

    def sections(self, key: str, default: Any = ...) -> list["Section"]:
        items: list[dict[str, Any]] = self.get(key, list[dict[str, Any]], default)
        return [Section(f"{self._name(key)}[{index}]", item) for index, item in enumerate(items)]

    def require(self, **supported: Any) -> None:
        """Refuse a setting that would change the result and that we do not reproduce. Unset ones pass."""
        for key, value in supported.items():
            if (self.kind if key == "type" else self.values.get(key)) not in (value, None, ""):
                raise self.unsupported(key)

    def unsupported(self, key: str) -> DeployError:
        return DeployError(
            f"its config has {self._name(key)}={reprlib.repr(self.values.get(key))}, "
            "which ct-deploy does not reproduce. See docs/checkpoints.md for what is supported."
        )

    def _name(self, key: str) -> str:
        return f"{self.path}.{key}".lstrip(".")
