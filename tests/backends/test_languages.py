import json
import shutil
import unicodedata
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from benchmarks.texts import IRRELEVANT, QUERY, RELEVANT, RUSSIAN, RUSSIAN_QUERY
from rerankq.backends.languages import SupportedLanguages
from rerankq.backends.local.checkpoint import Checkpoint
from rerankq.config import Config, load_config
from rerankq.ranking.types import ModelError, Passage
from tests.support.helpers import order, reranker_with
from tests.support.tiny_models import FLAN_T5, MINILM, MULTILINGUAL, SMOLLM2

ENGLISH = [RELEVANT, IRRELEVANT, "Bake the loaf for forty minutes."]
CASES = [json.loads(line) for line in (Path(__file__).parent / "languages.jsonl").read_text().splitlines()]
GERMAN = CASES[0]["query"], CASES[0]["documents"]


def requests_in(filename):
    """Each line is a model-written query and its passages, between bars."""
    lines = (Path(__file__).parent / filename).read_text(encoding="utf-8").splitlines()
    return [(query, passages) for query, *passages in (line.split("|") for line in lines)]


def without_accents(text):
    plain = unicodedata.normalize("NFKD", text.translate(str.maketrans("đĐłı", "dDli")))
    return plain.encode("ascii", "ignore").decode()


def can_read(literacy, query, texts):
    return literacy.can_read(query, list(map(Passage, texts)))


def literacy_of(name):
    return SupportedLanguages.of(AutoTokenizer.from_pretrained(name).backend_tokenizer)


@pytest.fixture(scope="module")
def minilm():
    return literacy_of(MINILM)


@pytest.mark.parametrize(
    ("query", "passages"),
    [
        (RUSSIAN_QUERY, RUSSIAN),
        (RUSSIAN_QUERY, ENGLISH),
        ("iPhone 15 Pro Max цена", RUSSIAN),
        ("как установить pip", ["Выполните команду python -m ensurepip --upgrade", *ENGLISH[:1], RUSSIAN[0]]),
        ("海龟寿命", ["海龟可以活五十到一百年。", "使用 Python install 命令安装软件包。"]),
        ("ウミガメの寿命", ["ウミガメは百年ほど生きます。"]),
        ("바다거북 수명", ["바다거북은 백 년까지 산다."]),
        ("كم تعيش السلاحف", ["تعيش السلاحف البحرية مئة عام."]),
        ("πόσο ζουν οι χελώνες", ["Οι χελώνες ζουν εκατό χρόνια."]),
        ("कछुए कितने साल जीते हैं", ["समुद्री कछुए सौ साल जीते हैं।"]),
    ],
)
def test_an_english_model_cannot_read_other_scripts(minilm, query, passages):
    assert not can_read(minilm, query, passages)


@pytest.mark.parametrize(
    ("query", "passages"),
    [
        ("crème brûlée à São Paulo", ["Où manger une crème brûlée ?", "Phở ở Hà Nội", "Größe, Łódź"]),
        ("for (i = 0; i < n; ++i)", ["x => x ** 2 // λ", "0xDEADBEEF", "42"]),
        ("😀🎉", ["🐢🐢🐢", "party time 🎉"]),
        ("what does здравствуйте mean", ["Здравствуйте is the formal Russian word for hello.", *ENGLISH]),
        ("東京 hotels", ["Tokyo (東京) has many hotels.", *ENGLISH]),
        ("π", ["π is about 3.14", "α + β = γ in a triangle"]),
        ("ＦＵＬＬ width 𝐛𝐨𝐥𝐝", ENGLISH),
        (QUERY, [RUSSIAN[0], *ENGLISH]),
        (QUERY, []),
    ],
)
def test_accents_code_emoji_and_a_few_foreign_words_are_no_obstacle(minilm, query, passages):
    assert can_read(minilm, query, passages)


def test_other_vocabularies():
    assert can_read(literacy_of(MULTILINGUAL), RUSSIAN_QUERY, RUSSIAN)
    assert not can_read(literacy_of(SMOLLM2), RUSSIAN_QUERY, RUSSIAN)


def test_a_user_can_say_what_a_model_reads():
    assert can_read(SupportedLanguages.named(["any"]), RUSSIAN_QUERY, RUSSIAN)
    assert can_read(SupportedLanguages.named(["Cyrillic"]), RUSSIAN_QUERY, RUSSIAN)
    assert not can_read(SupportedLanguages.named(["Cyrillic"]), QUERY, ENGLISH)


@pytest.mark.parametrize(
    ("query", "passages"),
    [(case["query"], case["documents"]) for case in CASES] + requests_in("not_english.txt"),
)
def test_an_english_model_cannot_read_other_languages_however_they_are_typed(minilm, query, passages):
    for typed in (
        str,
        without_accents,
        str.lower,
        str.upper,
        lambda text: unicodedata.normalize("NFD", text),
    ):
        assert not can_read(minilm, typed(query), map(typed, passages))
    assert not can_read(minilm, " ".join(query.split()[-2:]), passages)
    assert not can_read(minilm, QUERY, passages * 30)


def test_a_question_in_another_language_counts_unless_the_passages_quote_it(minilm):
    question = GERMAN[0]
    assert not can_read(minilm, question, ENGLISH)
    assert can_read(minilm, question, [*ENGLISH, f"{question} is how you ask that in German."])
    assert can_read(minilm, QUERY, [GERMAN[1][0], *ENGLISH])


@pytest.mark.parametrize(("query", "passages"), requests_in("odd_english.txt"))
def test_names_titles_code_and_logs_are_not_another_language(minilm, query, passages):
    for some in (passages, passages[:1], passages[1:] * 4, ENGLISH):
        assert can_read(minilm, query, some)


def test_only_an_english_vocabulary_limits_languages(minilm):
    assert minilm.languages == {"en"}
    assert can_read(literacy_of(FLAN_T5), *GERMAN)


@pytest.mark.parametrize(
    ("card", "languages"),
    [
        ("language: [no, pt-BR]", {"en", "no", "pt"}),
        ("language: multilingual", None),
        ("language: [", {"en"}),
    ],
)
def test_a_model_card_adds_languages(tiny, tmp_path, card, languages):
    folder = shutil.copytree(tiny["bert"], tmp_path / "model")
    (folder / "README.md").write_text(f"---\n{card}\n---\n")
    checkpoint = Checkpoint.open(str(folder), None)
    found = SupportedLanguages.of(checkpoint.tokenizer.backend_tokenizer, checkpoint.declared_languages)
    assert found.languages == languages


def test_named_languages_imply_their_scripts():
    named = SupportedLanguages.named
    assert can_read(named(None, ["de", "ru"]), *GERMAN)
    assert can_read(named(None, ["de", "ru"]), RUSSIAN_QUERY, RUSSIAN)
    assert not can_read(named(None, ["de"]), RUSSIAN_QUERY, RUSSIAN)
    assert not can_read(named(None, ["de"]), QUERY, ENGLISH)
    assert can_read(named(None, ["any"]), RUSSIAN_QUERY, RUSSIAN)
    with pytest.raises(ModelError, match="'German' is not a known language code"):
        named(None, ["German"])


async def test_a_student_of_the_default_model_keeps_the_order_of_german(tiny, caplog):
    async with reranker_with(tiny.settings("student")) as reranker:
        await reranker.rerank(*GERMAN)
        result = await reranker.rerank(*GERMAN)
    assert caplog.text.count("other_languages") == 1
    assert (result.reason, order(result)) == ("unsupported_language", [0, 1, 2, 3])


@pytest.mark.parametrize("settings", [{"languages": ["en", "de"]}, {"scripts": ["Latin"]}])
async def test_settings_override_the_vocabulary(tiny, settings):
    async with reranker_with(tiny.settings("student", **settings)) as reranker:
        assert (await reranker.rerank(*GERMAN)).status == "ok"


async def test_a_remote_model_can_be_limited_too(server):
    model = server.settings(languages=["en"])
    async with reranker_with(model) as reranker:
        assert (await reranker.rerank(*GERMAN)).reason == "unsupported_language"


def test_another_model_does_not_inherit_languages():
    config = Config(models={"default": {"model": "me/german", "languages": ["de"]}})
    assert load_config(config, model="me/french").models["default"].languages is None
