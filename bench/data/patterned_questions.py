"""One short tool list with any number of different questions for it. The wording is model-written."""

import random
from typing import Any

from cgen.bench.workload import Task

_CITIES = ["Lagos", "Lima", "Oslo", "Osaka", "Perth", "Quito", "Riga", "Seoul", "Tunis", "Zagreb", "Dakar", "Hanoi"]
_PEOPLE = ["Amara", "Bao", "Carmen", "Dmitri", "Esi", "Farid", "Greta", "Hiro", "Ines", "Jonas", "Kavya", "Luca"]
_GOODS = ["staplers", "desk lamps", "blue pens", "notebooks", "cables", "mugs", "folders", "markers", "envelopes"]
_QUESTIONS = (
    "Book room {number} for {person}, for {few} hours.",
    "Order {number} {goods} for the office in {city}.",
    "Assign ticket {number} to {person}.",
    "Find a hotel in {city} for {few} nights, at most {number} euros a night.",
)


def _tool(name: str, description: str, **types: str) -> dict[str, Any]:
    properties = {key: {"type": kind} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


TOOLS = [
    _tool("book_room", "Book a meeting room.", room="integer", person="string", hours="integer"),
    _tool("order_supplies", "Order office supplies.", item="string", quantity="integer", city="string"),
    _tool("assign_ticket", "Give a support ticket to a person.", ticket="integer", person="string"),
    _tool("find_hotel", "Search for a hotel.", city="string", nights="integer", max_price="integer"),
]


def task(question: str) -> Task:
    return Task(id=question, messages=[{"role": "user", "content": question}], tools=TOOLS)


def tasks(count: int) -> list[Task]:
    """Each question holds a number of its own, so no two have the same answer."""
    rng = random.Random(0)
    return [
        task(
            _QUESTIONS[index % len(_QUESTIONS)].format(
                number=number,
                few=rng.randint(2, 9),
                person=rng.choice(_PEOPLE),
                city=rng.choice(_CITIES),
                goods=rng.choice(_GOODS),
            )
        )
        for index, number in enumerate(rng.sample(range(100, 1000 + count), count))
    ]
