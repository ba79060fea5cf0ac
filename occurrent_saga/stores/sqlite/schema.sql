CREATE TABLE events (
    position INTEGER PRIMARY KEY,
    source TEXT NOT NULL, id TEXT NOT NULL, body TEXT NOT NULL,
    time INTEGER, arrived INTEGER NOT NULL, correlation TEXT, causation TEXT, headers TEXT
);
CREATE UNIQUE INDEX events_id ON events (id, source);
CREATE INDEX events_correlation ON events (correlation) WHERE correlation IS NOT NULL;

CREATE TABLE instances (
    saga TEXT NOT NULL, id TEXT NOT NULL, born INTEGER NOT NULL, revision INTEGER NOT NULL,
    version INTEGER NOT NULL, status TEXT NOT NULL, step TEXT NOT NULL, shape TEXT NOT NULL,
    changed INTEGER NOT NULL, due INTEGER, state TEXT,
    ready INTEGER, needs INTEGER NOT NULL, review INTEGER NOT NULL, ledger TEXT NOT NULL,
    owner TEXT, orphaned INTEGER
);
CREATE UNIQUE INDEX instances_id ON instances (saga, id);
CREATE INDEX instances_group ON instances (status, saga, step, shape);
CREATE INDEX instances_due ON instances (due) WHERE due IS NOT NULL;
CREATE INDEX instances_ready ON instances (ready) WHERE ready IS NOT NULL;

-- Keyed by birth first, so that the entries of one batch land on the same few pages.
CREATE TABLE journal (
    saga TEXT NOT NULL, id TEXT NOT NULL, born INTEGER NOT NULL, position INTEGER NOT NULL,
    source TEXT, event_id TEXT, doc TEXT NOT NULL,
    PRIMARY KEY (born, saga, id, position)
) WITHOUT ROWID;

CREATE TABLE editions (
    saga TEXT NOT NULL, number INTEGER NOT NULL, doc TEXT NOT NULL, PRIMARY KEY (saga, number)
);

CREATE TABLE workers (id TEXT PRIMARY KEY) WITHOUT ROWID;
