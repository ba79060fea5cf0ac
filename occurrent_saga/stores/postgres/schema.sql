-- Text that is compared has the collation "C", so that it sorts by its bytes as in the other stores.

CREATE TABLE saga_store (format integer NOT NULL, id text NOT NULL DEFAULT gen_random_uuid());

CREATE TABLE saga_events (
    position bigint GENERATED ALWAYS AS IDENTITY (SEQUENCE NAME positions) PRIMARY KEY,
    source text COLLATE "C" NOT NULL, id text COLLATE "C" NOT NULL, body text NOT NULL,
    time bigint, arrived bigint NOT NULL, correlation text COLLATE "C", causation text, headers text
);
CREATE UNIQUE INDEX events_id ON saga_events (id, source);
CREATE INDEX events_correlation ON saga_events (correlation, position)
    WHERE correlation IS NOT NULL;

-- Every poll and publish steps over dead index entries, so vacuum must come soon.
CREATE TABLE saga_kept (
    position bigint GENERATED ALWAYS AS IDENTITY,
    saga text COLLATE "C" NOT NULL,
    source text COLLATE "C" NOT NULL, event_id text COLLATE "C" NOT NULL,
    PRIMARY KEY (saga, position)
) WITH (
    vacuum_index_cleanup = on, vacuum_truncate = off,
    autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000
);
CREATE INDEX kept_event ON saga_kept (event_id, source);

-- Every look for work steps over dead index entries, so vacuum must not wait for a share of the rows.
-- Half of each page is left free, so that all its rows can be claimed with no write to an index.
CREATE TABLE saga_instances (
    saga text COLLATE "C" NOT NULL, id text COLLATE "C" NOT NULL,
    born bigint NOT NULL, revision bigint NOT NULL, version bigint NOT NULL,
    status text COLLATE "C" NOT NULL, step text COLLATE "C" NOT NULL,
    requirements text COLLATE "C" NOT NULL,
    changed bigint NOT NULL, due bigint, state text,
    ready bigint, needs bigint NOT NULL, delayed boolean NOT NULL, progress text NOT NULL,
    owner text COLLATE "C", orphaned boolean, claim bigint,
    held bigint NOT NULL DEFAULT 0, queue text COLLATE "C" NOT NULL DEFAULT '',
    repeatable boolean NOT NULL DEFAULT false, trouble text COLLATE "C", progressed bigint,
    PRIMARY KEY (saga, id)
) WITH (
    fillfactor = 50, vacuum_index_cleanup = on,
    autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000
);
-- The condition is always true. It keeps the planner from using this index to look up a key.
CREATE INDEX instances_group ON saga_instances (status, saga, step, requirements)
    WHERE status IS NOT NULL;
CREATE INDEX instances_due ON saga_instances (saga, due) WHERE due IS NOT NULL;
CREATE INDEX instances_ready ON saga_instances (saga, queue, delayed, ready)
    WHERE ready IS NOT NULL;
CREATE INDEX instances_held ON saga_instances (saga, status, held) WHERE held > 0;
CREATE INDEX instances_trouble ON saga_instances (trouble, saga, progressed, status)
    WHERE trouble IS NOT NULL;

-- Keyed by birth first, so that the entries of one batch land on the same few pages.
CREATE TABLE saga_journal (
    saga text COLLATE "C" NOT NULL, id text COLLATE "C" NOT NULL,
    born bigint NOT NULL, position bigint NOT NULL,
    source text COLLATE "C", event_id text COLLATE "C", doc text NOT NULL,
    PRIMARY KEY (born, saga, id, position)
);

CREATE TABLE saga_editions (
    generation bigint PRIMARY KEY,
    saga text COLLATE "C" NOT NULL, number bigint NOT NULL, retired boolean NOT NULL,
    doc text NOT NULL
);

CREATE TABLE saga_workers (id text COLLATE "C" PRIMARY KEY, expires timestamptz NOT NULL);

-- Each writer's last commit, for when its acknowledgement is lost.
CREATE TABLE receipts (
    writer text COLLATE "C" PRIMARY KEY, serial bigint NOT NULL, at timestamptz NOT NULL
) WITH (fillfactor = 10);

-- A crash or a failover empties an unlogged table. So its one row names a stretch of time in which
-- the server has lost nothing.
CREATE UNLOGGED TABLE uptime (
    one boolean PRIMARY KEY DEFAULT true, id text NOT NULL DEFAULT gen_random_uuid()
);

CREATE FUNCTION refuse(code text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RAISE 'A saga commit was decided on stale rows, and will be decided again' USING ERRCODE = code;
END
$$;

-- A row that is not committed cannot be seen, but inserting another with its key has to wait.
CREATE FUNCTION is_being_created(instances regclass, saga text, id text) RETURNS boolean
LANGUAGE plpgsql SET lock_timeout = 1 AS $$
BEGIN
    EXECUTE format(
        'INSERT INTO %s (saga, id, born, revision, version, status, step, requirements, changed,'
        ' needs, delayed, progress) VALUES ($1, $2, 0, 0, 0, $3, $3, $3, 0, 0, false, $3)'
        ' ON CONFLICT DO NOTHING', instances
    ) USING saga, id, '';
    RAISE 'This takes the row back';
EXCEPTION
    WHEN lock_not_available THEN RETURN true;
    WHEN raise_exception THEN RETURN false;
END
$$;
