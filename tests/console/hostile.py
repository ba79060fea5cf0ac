"""A store in which all text tries to pass for markup, with a secret wherever one fits."""

from attrs import field, frozen

from occurrent_saga import Admin, Issue, Retry, Runner, SqliteStore, saga

TEXT = '[red]<script>alert(1)</script>"\x1b]0;title\x07\x9b2J\u202e'
ID = f"../a b&id=?#%2F{TEXT}\nforged"
SECRET = "hunter2"


@frozen
class Login:
    user: str
    password: str = field(repr=False)


@frozen
class Noted:
    id: str
    logins: dict[int, tuple[Login, ...]]


@frozen
class Forward:
    login: Login


@frozen
class Notes:
    last: Login
    by_name: dict[str, list[Login]]


def last(event):
    return event.logins[1][0]


notes = (
    saga("notes", state=Notes | None, commands=Forward)
    .correlate_all(lambda e: e.id)
    .starts_on(Noted)
    .evolve(Noted, lambda _, e: Notes(last(e), {TEXT: [last(e)]}))
    .react(Noted, lambda _, e: [Issue(Forward(last(e)), target="<b>", headers={"token": SECRET})])
    .build()
)


def refuse(command, context):
    raise ValueError(f"{TEXT}\nforged")


def fill(path):
    handlers, store = {Forward: refuse}, SqliteStore(path)
    with Runner([notes], handlers=handlers, store=store, retry=Retry(attempts=1)) as runner:
        for secret in (SECRET, SECRET + "!"):
            runner.publish(Noted(ID, {1: (Login(TEXT, secret),)}), headers={"note": TEXT})
        runner.run_pending()
        Admin(runner, actor=TEXT).retry("notes", ID).unwrap()
        runner.run_pending()
    return path


def is_tame(text):
    return SECRET not in text and all(line.isprintable() for line in text.split("\n"))
