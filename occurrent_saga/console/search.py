"""Finding rows by a text that a person typed: part of an id, or a key that they subscribed to."""

import re
from unicodedata import normalize

from ..engine.instance import read_progress
from ..engine.keys import row_id
from ..engine.messages import MAX_ID_BYTES
from ..engine.subscriptions import is_shared, subscription_of
from ..model.text import is_storable
from ..operations.editions import outlines
from ..stores.interface import Store
from ..stores.values import SUBSCRIBER, IdPattern, Query, Row

MOST_SUBSCRIBERS = 1000
_SPACES = " \t\n\xa0\u2009\u202f\u3000"
_ESCAPE = re.compile(r"\\(?:[nrt]|x[0-9a-f]{2}|u[0-9a-f]{4}|U000[0-9a-f]{5})")


def spellings(text: str) -> list[str]:
    """What a text may stand for, the likeliest first. Only those that an id could hold.

    It may have been copied from the console, which shows an unprintable character as an escape.
    """
    text = text.strip() or text
    unescaped = _ESCAPE.sub(lambda match: match[0].encode().decode("unicode_escape"), text)
    forms = dict.fromkeys([text, unescaped, normalize("NFC", text), normalize("NFD", text)])
    return [form for form in forms if is_storable(form) and len(form) <= MAX_ID_BYTES]


def pattern_of(text: str, *, whole: bool = False) -> IdPattern:
    """Matches the text in either case, with any kind of space for a space."""
    return IdPattern(tuple(map(_alike, text)), whole)


def _alike(char: str) -> str:
    forms = {char, normalize("NFKC", char), *(_SPACES if char.isspace() else "")}
    cases = {case for form in forms for case in (form, form.lower(), form.upper())}
    return "".join(sorted(case for case in cases if len(case) == 1))


def rows_with_key(store: Store, text: str) -> list[Row]:
    """The instances that hold this key, or else the row that keeps its events.

    Of those that share a key, it gives the first `MOST_SUBSCRIBERS`.
    """
    wanted = {
        (outline.name, subscription_of(topic, key))
        for outline in outlines(store).values()
        for topic in outline.topics
        for key in (text, text.lower(), text.upper())
    }
    found = []
    for saga, subscription in wanted:
        if is_shared(subscription):
            query = Query(statuses=(SUBSCRIBER,), saga=saga, id_prefix=row_id(subscription))
            key_rows = store.select(query, MOST_SUBSCRIBERS)
        else:
            key_rows = store.load([(saga, row_id(subscription))])
        found += [row for row in key_rows if row.held]
        holders = [(saga, id) for row in key_rows if (id := read_progress(row.progress).holder)]
        rows = store.load(holders) if holders else []
        found += [row for row in rows if subscription in read_progress(row.progress).subscriptions]
    return found
