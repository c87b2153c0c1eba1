"""The sentences of the text tasks. A language model wrote them, and gave them their labels."""

# A sentence that takes no side, then one in favour and one against.
REVIEWS = (
    ("We went on Tuesday.", "The acting is superb.", "The acting is dreadful."),
    ("It runs two hours.", "I loved every minute.", "I hated every minute."),
    ("The table was round.", "Dinner was delicious.", "Dinner tasted awful."),
    ("The book is blue.", "What a gripping story!", "What a tedious story!"),
    ("Our room faced north.", "The staff were lovely.", "The staff were rude."),
    ("It came by post.", "It works beautifully.", "It broke at once."),
    ("There are ten songs.", "Each is a delight.", "None is any good."),
    ("I sat in row five.", "The play never bores.", "The play never works."),
    ("It is set in Rome.", "The jokes are brilliant.", "The jokes fall flat."),
    ("The shop opens at nine.", "Service is excellent.", "Service is terrible."),
    ("My sister chose it.", "It is not bad at all.", "It is not good at all."),
    ("The tour starts here.", "Our guide was wonderful.", "Our guide was useless."),
    ("The case is plastic.", "I recommend it warmly.", "I regret buying it."),
    ("This is part three.", "It is the best yet.", "It is the worst yet."),
    ("We took the train.", "The trip was a joy.", "The trip was a disaster."),
    ("The game has cards.", "It is great fun.", "It is a dull chore."),
)

# A prompt whose next word is the one that fills it, and words for it.
PROMPTS = (
    ("Anna lives in {}. Tom says that Anna lives in", ("Oslo", "Lima")),
    ("The password is {}. I repeat, the password is", ("tiger", "lemon")),
    ("We met Doctor {} at noon. Later we thanked Doctor", ("Patel", "Weber")),
    ("King {} ruled for years. The people loved King", ("Louis", "Otto")),
    ("Captain {} gave the order. The crew obeyed Captain", ("Morgan", "Hayes")),
    ("Lake {} is deep. We swam in Lake", ("Geneva", "Victoria")),
    ("Judge {} read the case. Nobody doubted Judge", ("Foster", "Chen")),
    ("They climbed Mount {}. It snowed on Mount", ("Kenya", "Logan")),
    ("Senator {} spoke first. The crowd cheered Senator", ("Brooks", "Ortiz")),
    ("She studied {} history, and he studied", ("Roman", "Chinese")),
    ("Professor {} wrote it. I emailed Professor", ("Singh", "Meyer")),
    ("Hurricane {} hit the coast. Towns fled Hurricane", ("Maria", "Ivan")),
    ("Queen {} sailed home. Bells rang for Queen", ("Anne", "Margaret")),
    ("Officer {} stopped us. We thanked Officer", ("Grant", "Lopez")),
    ("The train to {} was late, so we missed the train to", ("Leeds", "Munich")),
    ("Project {} began in May. Money ran out for Project", ("Mercury", "Atlas")),
)
