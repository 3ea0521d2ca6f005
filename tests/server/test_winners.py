import itertools
import pickle
import string

from rerankq import Request, Result
from rerankq.server.monitor import WinnerTracker


def words(count):
    return map("".join, itertools.islice(itertools.product(string.ascii_lowercase, repeat=3), count))


def wins(winners, query, document, *, rivals=("other",), score=0.9):
    request = Request(query=query, documents=[document, *rivals])
    result = Result.unranked(request, "timeout", 0)
    result.results[0].relevance_score = score
    return winners.has_new_suspect(request, result)


def test_a_document_with_no_id_is_known_by_its_text():
    winners = WinnerTracker(3)
    assert [wins(winners, query, "pick me") for query in words(5)] == [False, False, True, False, False]


def test_a_popular_query_counts_once_however_it_is_spelt():
    winners = WinnerTracker(2)
    assert not any(wins(winners, query, "d") for query in ["order 12", "order 12", "Order 345?", " ORDER"])
    assert wins(winners, "заказ", "d")


def test_documents_that_only_share_a_position_as_their_id_are_not_one():
    winners = WinnerTracker(2)
    assert not any(wins(winners, query, {"id": 0, "text": query}) for query in words(5))


def test_coming_first_unscored_or_unopposed_is_no_win():
    winners = WinnerTracker(2)
    assert not any(wins(winners, query, "d", score=None) for query in words(5))
    assert not any(wins(winners, query, "d", rivals=()) for query in words(5))


def test_old_wins_are_forgotten():
    winners = WinnerTracker(3, window=10)
    queries = list(words(200))
    assert not any(wins(winners, query, query if n % 5 else "d") for n, query in enumerate(queries[:100]))
    assert sum(wins(winners, query, query if n % 2 else "d") for n, query in enumerate(queries[100:])) == 1


def test_memory_is_bounded():
    winners, sizes = WinnerTracker(2, window=50), []
    for number, query in enumerate(words(2000)):
        wins(winners, query, {"id": "long" * 1000, "text": str(number // 3)})
        if number in (100, 1999):
            sizes.append(len(pickle.dumps(winners)))
    assert sizes[1] < 1.2 * sizes[0] < 4000
