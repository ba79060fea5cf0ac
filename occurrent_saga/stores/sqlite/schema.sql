CREATE TABLE saga_events (
    position INTEGER PRIMARY KEY,
    source TEXT NOT NULL, id TEXT NOT NULL, body TEXT NOT NULL,
    time INTEGER, arrived INTEGER NOT NULL, correlation TEXT, causation TEXT, headers TEXT
);
CREATE UNIQUE INDEX events_id ON saga_events (id, source);
CREATE INDEX events_correlation ON saga_events (correlation) WHERE correlation IS NOT NULL;

CREATE TABLE saga_kept (
    position INTEGER PRIMARY KEY AUTOINCREMENT,
    saga TEXT NOT NULL, source TEXT NOT NULL, event_id TEXT NOT NULL
);
CREATE INDEX kept_saga ON saga_kept (saga);
CREATE INDEX kept_event ON saga_kept (event_id, source);

-- A migrated file also has the column `orphaned`, which is not used.
CREATE TABLE saga_instances (
    saga TEXT NOT NULL, id TEXT NOT NULL, born INTEGER NOT NULL, revision INTEGER NOT NULL,
    version INTEGER NOT NULL, status TEXT NOT NULL, step TEXT NOT NULL, requirements TEXT NOT NULL,
    changed INTEGER NOT NULL, due INTEGER, state TEXT, held INTEGER NOT NULL,
    ready INTEGER, queue TEXT NOT NULL, delayed INTEGER NOT NULL, needs INTEGER NOT NULL,
    trouble TEXT, progressed INTEGER, progress TEXT NOT NULL, owner TEXT, repeatable INTEGER NOT NULL
);
CREATE UNIQUE INDEX instances_id ON saga_instances (saga, id);
CREATE INDEX instances_group ON saga_instances (status, saga, step, requirements);
CREATE INDEX instances_due ON saga_instances (saga, due) WHERE due IS NOT NULL;
CREATE INDEX instances_ready ON saga_instances (saga, queue, delayed, ready)
    WHERE ready IS NOT NULL;
CREATE INDEX instances_held ON saga_instances (saga, status, held) WHERE held > 0;
CREATE INDEX instances_trouble ON saga_instances (trouble, saga, progressed, status)
    WHERE trouble IS NOT NULL;

-- Entries are appended, and keyed by birth first, so that one batch writes only a few pages.
-- In a migrated file it is WITHOUT ROWID, where each entry over 1,000 bytes takes a page of its own.
CREATE TABLE saga_journal (
    saga TEXT NOT NULL, id TEXT NOT NULL, born INTEGER NOT NULL, position INTEGER NOT NULL,
    source TEXT, event_id TEXT, doc TEXT NOT NULL,
    PRIMARY KEY (born, saga, id, position)
);

CREATE TABLE saga_editions (
    generation INTEGER PRIMARY KEY,
    saga TEXT NOT NULL, number INTEGER NOT NULL, retired INTEGER NOT NULL, doc TEXT NOT NULL
);

CREATE TABLE saga_workers (id TEXT PRIMARY KEY) WITHOUT ROWID;
