"""What erasing an instance needs: two searches, emptying events in a commit, and scrubbing."""

import pytest

from ...model.errors import ConflictError
from ...stores.values import Batch, Query
from .samples import ODD_TEXT, Opener, entry, event, filled, ids, journal, logged, row, stored, take


class Erasure:
    def test_rows_are_found_by_the_very_text_in_their_progress(self, open_store: Opener) -> None:
        rows = [row(f"{number:02}", progress=f"<{text}>") for number, text in enumerate(ODD_TEXT)]
        store = filled(open_store, *rows)
        for text in ODD_TEXT:
            found = store.select(Query(progress_contains=text), 100)
            assert ids(found) == ids(each for each in rows if text in each.progress)

    def test_each_entry_that_names_an_event_is_a_reference(self, open_store: Opener) -> None:
        first, second = row("first", version=3), row("second", saga="t", version=2)
        shared, namesake, loose = event("a"), event("a", source=""), event("loose")
        entries = [entry(first, 1, shared), entry(first, 2), entry(first, 3, shared)]
        entries += [entry(second, 1, shared), entry(second, 2, namesake)]
        store = open_store()
        store.commit(Batch([shared, namesake, loose], entries, [first, second]))
        found = sorted(store.references([shared.key, loose.key]))
        assert found == [(shared.key, each.key) for each in (first, first, second)]
        assert store.references([namesake.key]) == [(namesake.key, second.key)]
        assert store.references([]) == []

    def test_an_emptied_event_is_still_known_and_has_no_content(self, open_store: Opener) -> None:
        rich = event("a", correlation="c", causation="d", headers="{}")
        namesake, naming = event("a", source=""), row("naming", version=1)
        store = open_store()
        store.commit(Batch([rich, namesake], [entry(naming, 1, rich)], [naming]))
        store.commit(Batch(emptied=[rich.key]))
        assert (logged(store), store.log(0, 10, "c")) == ([namesake], [])
        assert journal(store, naming) == [entry(naming, 1, event("a", body=""))]
        assert store.seen([rich.key]) == {rich.key}

    def test_events_are_emptied_with_their_batch_or_not_at_all(self, open_store: Opener) -> None:
        store = filled(open_store, row("taken"))
        store.commit(Batch([event("a")]))
        with pytest.raises(ConflictError):
            store.commit(Batch(created=[row("taken")], emptied=[event("a").key]))
        with pytest.raises(ConflictError):
            store.commit(Batch(created=[row("new")], emptied=[event("a").key, event("b").key]))
        assert (logged(store), stored(store, row("new"))) == ([event("a")], None)

    def test_scrubbing_changes_nothing_that_is_stored(self, open_store: Opener) -> None:
        store = filled(open_store, row("later", ready=2), row("sooner", ready=1))
        store.commit(Batch([event("a"), event("b")]))
        store.commit(Batch(emptied=[event("a").key]))
        worker, log = store.join(), store.log(0, 10)
        open_store().scrub()
        assert (store.log(0, 10), ids(take(store, worker))) == (log, ["sooner", "later"])
