import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rerankq.ranking.parsing import has_complete_ranking, parse_choice, parse_decimal, parse_permutation

PIECES = [
    "[",
    "]",
    " > ",
    ",",
    ".",
    "-",
    "%",
    "e",
    "0",
    "1",
    "2",
    "12",
    "٣",
    "３",
    "²",
    "A",
    "Passage ",
    "<think>",
    "</think>",
]
REPLIES = st.text() | st.lists(st.sampled_from(PIECES)).map("".join)


@settings(max_examples=500)
@given(REPLIES, st.integers(1, 25))
def test_any_text_gives_a_permutation_and_a_share_or_nothing(reply, count):
    labels = [str(number + 1) for number in range(count)]
    for parse in parse_permutation, parse_choice:
        assert sorted(parse(reply, labels).order) == list(range(count))
    value, _ = parse_decimal(reply)
    assert value is None or 0 <= value <= 1


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("[2] > [3] > [1]", ([1, 2, 0], 3, False)),
        ("［２］＞［３］＞［１］", ([1, 2, 0], 3, False)),
        ("2 > 3 > 1", ([1, 2, 0], 3, False)),
        ("Of the 3 passages: [2] > [3] > [1].", ([1, 2, 0], 3, False)),
        ("<think>[1] > [2] > [3]?</think>[3] > [2] > [1]", ([2, 1, 0], 3, False)),
        ("[1] looks good</think>[3] > [2] > [1]", ([2, 1, 0], 3, False)),
        ("[3] > [3] > [9] > [0] > [1]", ([2, 0, 1], 2, True)),
        ("[1] is off topic, [2] is vague, [3] answers it. So: [3] > [2] > [1]", ([2, 1, 0], 3, False)),
        ("1. [3]\n2. [1]\n3. [2]", ([2, 0, 1], 3, True)),
        ("[3] > [2", ([2, 0, 1], 1, True)),
        ("<think>[3] > [2] > [1]", ([0, 1, 2], 0, True)),
        ("I cannot rank these 3 passages. Error 2.", ([0, 1, 2], 0, True)),
        ("", ([0, 1, 2], 0, True)),
    ],
)
def test_permutations(reply, expected):
    assert parse_permutation(reply, "123") == expected


@pytest.mark.parametrize(
    ("reply", "choice", "repaired"),
    [
        ("B", 1, False),
        ("**[B]**.", 1, False),
        ("Passage C", 2, False),
        ("A good match is Passage B.", 1, True),
        ("A careful reader cannot tell.", None, True),
        ("[A] is worse than [B]", None, True),
        ("B\n\nPassage A is about bread.", 1, True),
        ("**B**. Passage A is unrelated", 1, True),
        ("Z", None, True),
    ],
)
def test_choices(reply, choice, repaired):
    parsed = parse_choice(reply, "ABC")
    assert (parsed.order[0] if parsed.named else None, parsed.repaired) == (choice, repaired)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (" 0.8\n", (0.8, False)),
        ("1", (1, False)),
        ("<think>0.1?</think>.25", (0.25, False)),
        ("Score: 0.7.", (0.7, True)),
        ("On a scale from 0.0 to 1.0, I give it 0.9", (0.9, True)),
        ("0.6/1.0", (0.6, True)),
        ("About 85%", (0.85, True)),
        ("7", (None, True)),
        ("-0.5", (None, True)),
        ("1/10", (None, True)),
        ("0.2 or 0.9", (None, True)),
        ("NaN", (None, True)),
    ],
)
def test_decimals(reply, expected):
    assert parse_decimal(reply) == expected


def test_a_ranking_is_whole_only_once_a_chain_names_every_label():
    assert not has_complete_ranking("[1] is vague, [2] is not. So: [2] >", "12")
    assert has_complete_ranking("[1] is vague, [2] is not. So: [2] > [1]", "12")


def test_a_reply_that_was_cut_off_is_not_trusted():
    assert parse_choice("Passage A is about bread, whereas", "AB", is_cut_off=True).named == 0
    assert parse_decimal("It is 0.", is_cut_off=True) == (None, True)
    assert parse_decimal("0.9, because the", is_cut_off=True) == (0.9, True)


@pytest.mark.parametrize(
    "reply",
    [
        "I cannot rate this, as 1 field is missing.",
        "I'm sorry, but I can’t help with passage [1] or passage [2].",
        "I am unable to rank these: [1], [2], [3]",
        "Score: 0 (impossible to assess)",
        "I won't choose Passage B.",
        "Please send the passages, and I will answer in the form [2] > [1].",
        "Passages [1], [2] and [3] are empty.",
        "[1], [2] are missing",
        "Missing passages: 1, 2",
        "[1] is about bread.\n[2] is about turtles.",
        "A) is about bread\nB) is about turtles",
        "See [2] for details.",
        "I need Passage A to answer.",
        "To pick the best, send passage [A] again.",
        "Please resend [1] so I can answer.",
        "Passage A is about bread.",
        "Passage [B] is not relevant.",
        "The least relevant passage is B.",
        "Neither is good, though [A] is long.",
        "Is Passage A the best?",
        "The best source is vitamin C.",
        "It mentions [B], and since 3 > 2, it is odd.",
        "1 field is missing.",
        "1. The passage is about turtles.",
        "The number of missing fields is 1.",
        "The passage describes version 0.9.",
        "0.5 mg is the dose in the passage.",
        "The passage says that 50% of turtles survive.",
        "Score: 1 out of 10",
        "Error: 1",
        "0.2, 0.9",
        "Score: 0.2\nScore: 0.9",
    ],
)
def test_refusals_and_prose_are_no_answer_in_any_mode(reply):
    assert parse_decimal(reply) == (None, True)
    assert parse_choice(reply, "ABC").named == 0
    assert parse_permutation(reply, "123").named == 0
    assert not has_complete_ranking(reply, "12")


@pytest.mark.parametrize(
    "reply",
    [
        "Score: 0.8",
        "**0.8**",
        "**Relevance score (0-1):** 0.8",
        '```json\n{"score": 0.8}\n```',
        "<score>0.8</score>",
        "This passage deserves a 0.8.",
        "0.8 (highly relevant)",
        "0.8 - it names 2 of the 3 causes",
        "0.8 The passage cannot answer all of it.",
        "It names 2 causes.\n\n0.8",
        "It names the cause. 0.8",
        "I would rate this passage a 0.8 because it names 1 cause.",
        "I'd give it 0.8 out of 1.",
        "The passage answers the query well: 0.8",
        "I can't determine this exactly, but my estimate is 0,8.",
    ],
)
def test_a_stated_score_counts(reply):
    assert parse_decimal(reply) == (0.8, True)


@pytest.mark.parametrize(
    "reply",
    [
        "Answer: B",
        "**Answer:**\nB",
        "The answer is B.",
        "I would choose [B].",
        "B is better.",
        "I think B is better",
        "I think it's B.",
        "It is Passage B",
        "[B] <passage>Turtles swim.</passage>",
        "B - it names the cause",
        "Passage B is more relevant than Passage A.",
        "Passage A is not relevant. Passage B answers the query.",
        "Passage B answers it best, because [A] does not.",
    ],
)
def test_a_stated_choice_counts(reply):
    assert parse_choice(reply, "ABC") == ([1, 0, 2], 1, True)


@pytest.mark.parametrize(
    "reply",
    [
        "[3], [1], [2]",
        "[3, 1, 2]",
        "Ranking: 3, 1, 2.",
        "The order is [3], [1], [2] because of the cause.",
        "Passage 3 > Passage 1 > Passage 2",
        "1. Passage 3\n2. Passage 1\n3. Passage 2",
        "**[3]** > **[1]** > **[2]**",
        "[3]\n[1]\n[2]",
        "1. [3] names the cause, unlike [2]\n2. [1] is vague\n3. [2]",
        "The best is [3], followed by [1], then [2].",
        "Passage [3] is the most relevant.",
        "[3]",
    ],
)
def test_a_stated_ranking_counts(reply):
    assert parse_permutation(reply, "123").order == [2, 0, 1]
