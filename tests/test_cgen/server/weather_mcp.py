"""An MCP server on standard input and output."""

from typing import Literal

from mcp.server import MCPServer

server = MCPServer("weather")


@server.tool()
def get_weather(city: Literal["Oslo", "Lima"]) -> str:
    """Current weather in a city."""
    return f"Light rain in {city}"


if __name__ == "__main__":
    server.run()
