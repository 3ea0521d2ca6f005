"""Sample queries and passages, for tests and benchmarks."""

QUERY = "how long do sea turtles live?"
RELEVANT = "Sea turtles live for 50 to 100 years, depending on the species."
IRRELEVANT = "The train to Leeds leaves from platform four."
LONG = " ".join(
    f"In week {week} the keepers weighed {week * 3} hatchlings on the beach." for week in range(25)
)
TOO_LONG = " ".join([LONG] * 4)
PASSAGES = [IRRELEVANT, LONG, RELEVANT, "Turtles", "Café prices rose 4% — again!", "(see {document}, p. 3)"]

RUSSIAN_QUERY = "сколько живут морские черепахи"
RUSSIAN = [
    "Поезд в Казань отправляется с четвёртой платформы.",
    "Морские черепахи живут от пятидесяти до ста лет.",
    "Хлеб нужно выпекать сорок минут.",
]
