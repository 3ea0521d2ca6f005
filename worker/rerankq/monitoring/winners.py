"""Finds documents that come first for suspiciously many different queries, as one written to win would."""

from collections import Counter, OrderedDict

from rerankq.config.monitoring import WINNER_WINDOW_QUERIES
from rerankq.messages import Request, Result, document_text

# "Order 1234?" and "order 99" are one query.
INSIGNIFICANT = bytes(byte for byte in range(128) if not chr(byte).isalpha())


class Winners:
    """Remembers the winner of each of the latest different queries. It keeps hashes, and no text."""

    def __init__(self, suspicious_wins: int, window: int = WINNER_WINDOW_QUERIES) -> None:
        self._suspicious_wins = suspicious_wins
        self._window = window
        self._winner_by_query: OrderedDict[int, int] = OrderedDict()
        self._wins: Counter[int] = Counter()
        self._suspects: set[int] = set()

    def has_new_suspect(self, request: Request, result: Result) -> bool:
        """Note the result's winner, and return whether this win is the one that makes it a suspect."""
        if not result.results or result.results[0].relevance_score is None or len(request.documents) < 2:
            return False
        best = result.results[0]
        # With its text, since some programs number each request's documents from 0.
        winner = hash((best.id, document_text(request.documents[best.index])))
        query = hash(request.query.casefold().encode(errors="replace").translate(None, INSIGNIFICANT))
        self._wins[winner] += 1
        if query in self._winner_by_query:
            self._forget_win(self._winner_by_query.pop(query))
        elif len(self._winner_by_query) == self._window:
            self._forget_win(self._winner_by_query.popitem(last=False)[1])
        self._winner_by_query[query] = winner
        if self._wins[winner] < self._suspicious_wins or winner in self._suspects:
            return False
        self._suspects.add(winner)
        return True

    def _forget_win(self, document: int) -> None:
        self._wins[document] -= 1
        if not self._wins[document]:
            self._wins.pop(document)
            self._suspects.discard(document)
