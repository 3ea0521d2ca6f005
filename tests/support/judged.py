"""Small made-up collections, written into the working folder."""

import re
from pathlib import Path

import orjson

from benchmarks.servers import passages_in

FILES = "requests.jsonl --qrels qrels.txt"

CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Kenya": "Nairobi",
    "Peru": "Lima",
    "Norway": "Oslo",
    "Egypt": "Cairo",
    "Canada": "Ottawa",
    "Spain": "Madrid",
    "Cuba": "Havana",
    "Nepal": "Kathmandu",
    "Italy": "Rome",
    "Ghana": "Accra",
}


def write_collection(pools, **fields):
    """`pools` maps each query to its passages, of which the last is the relevant one."""
    requests, qrels = [], []
    for number, (query, texts) in enumerate(pools.items()):
        documents = [{"id": f"d{number}-{place}", "text": text} for place, text in enumerate(texts)]
        requests.append(orjson.dumps({"id": number, "query": query, "documents": documents, **fields}))
        qrels.append(f"{number} 0 {documents[-1]['id']} 1")
    Path("requests.jsonl").write_bytes(b"\n".join(requests))
    Path("qrels.txt").write_text("\n".join(qrels))


def write_worths(queries=12, **fields):
    """Each passage states its worth, for a scripted model to read. The first stage has them backwards."""
    worths = "0.1", "0.4", "0.9"
    write_collection({f"query {n}": [f"worth {each}" for each in worths] for n in range(queries)}, **fields)


def write_capitals():
    """For real models."""
    write_collection(
        {
            f"what is the capital of {country}": [
                "Knead the dough for ten minutes.",
                f"Farmers in {country} keep goats.",
                f"{city} is the capital of {country}.",
            ]
            for country, city in CAPITALS.items()
        }
    )


def worths_in(prompt):
    return [float(re.search(r"worth ([\d.]+\d)", passage)[1]) for passage in passages_in(prompt)]


def honest(prompt):
    worths = worths_in(prompt)
    if "decimal number" in prompt:
        return str(worths[0])
    places = sorted(range(len(worths)), key=lambda place: -worths[place])
    return "ABCD"[places[0]] if "its letter" in prompt else " > ".join(f"[{place + 1}]" for place in places)


def by_position(prompt):
    """Scores honestly, but as a listwise judge always turns its window round."""
    if "decimal number" in prompt:
        return honest(prompt)
    return " > ".join(f"[{label}]" for label in range(len(passages_in(prompt)), 0, -1))
