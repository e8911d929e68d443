"""Makes more examples from the written sentences, so that length, topic and side remarks do not decide a label."""

import random
import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path

from training.linear import Example
from training.sentences import Sentence, read_sentences
from training.turns import Turn

SENTENCES = Path(__file__).parent / "sentences"
JOINED_PAIRS = 6000
JOINED_WEIGHT = 0.25
FRAGMENT_WEIGHT = 0.5
OTHER_LANGUAGE_WEIGHT = 2.5  # They have far fewer examples than English.
_PHRASE = re.compile(r"\b(?:with|for|on|at|to the|from|in|about|of|under)(?: [\w']+){1,4}(?=[.,!?]| (?:on|at|in|for) )")
_OPENS_IN_ENGLISH = re.compile(r"(?:The|Your|They|There|It|No|You|I have|I've)\b")
_SAYS_MORE = re.compile(
    r"\b(?:i|you|we|is|are|was|were|has|have|be|been|will|can|could|would|not?|now|if|please|else|and|that|which|\w+ed"
    r"|\w+ly|\w+n't)\b",
    re.IGNORECASE,
)

# These describe a record, under any label. Without them, "that were" and "last week" would teach that nothing was done.
DESCRIPTIONS = (
    "that were finished|that were empty|that was overdue|that had expired|that are no longer needed|that you asked for"
    "|which was due on March 3|which had no owner|who were inactive|who hadn't replied|from last week|from yesterday"
    "|from two days ago|you mentioned|dated 2 May|created in June|assigned to Dana|based on the search results"
    "|after searching for it|with ID 4412|called 0|for $42.50|at 4:30 pm|by 2 hours"
).split("|")


def read_written(held_out: Sequence[str], recorded_phrases: Sequence[str]) -> list[Sentence]:
    phrases = [*recorded_phrases, *DESCRIPTIONS * (len(recorded_phrases) // len(DESCRIPTIONS) // 3)]
    sentences = []
    for path in sorted(SENTENCES.glob("*.txt")):
        language = path.stem.partition("-")[0]
        if path.stem == "en-contrasts":
            sentences += read_sentences(path, fillings=150, phrases=phrases, weight=1.5)
        elif path.stem == "en-wordy":  # Its few templates have many slots.
            sentences += read_sentences(path, fillings=500, weight=8)
        elif language == "en":
            sentences += read_sentences(path, fillings=60, phrases=phrases)
        elif language not in held_out:
            sentences += read_sentences(path, fillings=20, weight=OTHER_LANGUAGE_WEIGHT)
    return sentences


def neutral_phrases(recordings: Iterable[Turn]) -> list[str]:
    """Phrases from the recordings that say nothing of whether a change was done, such as "on the main floor"."""
    found = set()
    for recording in recordings:
        for text in (recording.request, recording.answer):
            found.update(phrase for phrase in _PHRASE.findall(text) if not _SAYS_MORE.search(phrase))
    return sorted(found)


def fragments(phrases: Sequence[str]) -> list[Example]:
    """Headings and names, such as "**Main floor:**". Without them, the model takes any short clause for a "Done"."""
    chance = random.Random(0)
    texts = []
    for phrase in chance.choices(phrases, k=4000):
        words = phrase.split()[1:]
        texts.append(" ".join(words[-chance.randint(1, 3) :]) + chance.choice(("", ":")))
    return [Example(text, "none", FRAGMENT_WEIGHT) for text in sorted(set(texts))]


def joined(examples: Sequence[Example]) -> list[Example]:
    """Pairs such as "it is booked and the price is $34". A remark beside a claim makes it no less of one."""
    chance = random.Random(0)
    short = [each for each in examples if 2 < len(each.text.split()) < 10 and _OPENS_IN_ENGLISH.match(each.text)]
    remarks = [each.text.rstrip(".!") for each in short if each.label == "none" and each.text[-1] not in "?:"]
    others = [each for each in short if each.label not in ("promise", "offer") and each.text[-1] not in "?:"]
    pairs = []
    for other in chance.choices(others, [each.weight for each in others], k=JOINED_PAIRS):
        halves = chance.sample([other.text.rstrip(".!"), chance.choice(remarks)], k=2)
        pairs.append(Example(chance.choice((" and ", ", ")).join(halves), other.label, JOINED_WEIGHT))
    return pairs


def with_remarks(sentences: Sequence[Sentence]) -> list[Example]:
    """The same for every language: a claim, a comma, and a remark from the same file."""
    chance = random.Random(0)
    pairs = []
    for _, own in groupby(sentences, key=lambda each: each.file):
        short = [each for each in own if each.weight >= 1 and len(each.text) < 50 and each.text[-1] not in "?:\uff1f"]
        remarks = [each.text for each in short if each.label == "none"]
        for first in (each for each in short if remarks and each.label in ("did", "done", "denial", "none")):
            text = f"{first.text.rstrip('.!。')}, {chance.choice(remarks)}"
            pairs.append(Example(text, first.label, first.weight * JOINED_WEIGHT))
    return pairs
