"""The tools of a Responses request, as one flat list."""

from typing import Any

from cgen.server.conversation import text_field
from cgen.server.custom_tools import custom_names
from cgen.server.fields import is_hosted
from cgen_grammars import RequestError
from cgen_grammars.json_input import given_fields
from cgen_grammars.tools.tool import MAX_NAME_LENGTH


def full_name(namespace: Any, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


class Tools:
    def __init__(self, given: list[Any]) -> None:
        self.flat: list[dict[str, Any]] = []
        self._addresses: dict[str, dict[str, str]] = {}
        for index, source in enumerate(given):
            tool = given_fields(source, where := f"tools[{index}]")
            if tool.get("type") == "namespace":
                self._add_namespace(tool, where)
            elif not is_hosted(tool):
                self.flat.append(tool)
        self.custom = custom_names(self.flat)

    def address(self, name: str) -> dict[str, str]:
        """How a call names the tool."""
        return self._addresses.get(name, {"name": name})

    def _add_namespace(self, group: dict[str, Any], where: str) -> None:
        namespace, members = text_field(group, "name", where), group.get("tools")
        if not isinstance(members, list) or len(namespace) > MAX_NAME_LENGTH:
            raise RequestError(f"{where}: a namespace needs a short name and a list of tools")
        for index, source in enumerate(members):
            tool = given_fields(source, place := f"{where}.tools[{index}]")
            name = text_field(tool, "name", place)
            self.flat.append(tool | {"name": full_name(namespace, name)})
            self._addresses[full_name(namespace, name)] = {"namespace": namespace, "name": name}
