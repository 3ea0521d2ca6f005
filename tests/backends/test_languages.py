import pytest
from transformers import AutoTokenizer

from benchmarks.texts import IRRELEVANT, QUERY, RELEVANT, RUSSIAN, RUSSIAN_QUERY
from rerankq.backends.languages import SupportedLanguages
from rerankq.ranking.types import Passage
from tests.support.tiny_models import MINILM, MULTILINGUAL, SMOLLM2

ENGLISH = [RELEVANT, IRRELEVANT, "Bake the loaf for forty minutes."]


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
