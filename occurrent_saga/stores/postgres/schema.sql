-- Text that is compared has the collation "C", so that it sorts by its bytes as in the other stores.

CREATE TABLE saga_store (format integer NOT NULL, id text NOT NULL DEFAULT gen_random_uuid());

CREATE TABLE events (
    position bigint GENERATED ALWAYS AS IDENTITY (SEQUENCE NAME positions) PRIMARY KEY,
    source text COLLATE "C" NOT NULL, id text COLLATE "C" NOT NULL, body text NOT NULL,
    time bigint, arrived bigint NOT NULL, correlation text COLLATE "C", causation text, headers text
);
CREATE UNIQUE INDEX events_id ON events (id, source);
CREATE INDEX events_correlation ON events (correlation, position) WHERE correlation IS NOT NULL;

-- Every look for work steps over dead index entries, so vacuum must not wait for a share of the rows.
CREATE TABLE instances (
    saga text COLLATE "C" NOT NULL, id text COLLATE "C" NOT NULL,
    born bigint NOT NULL, revision bigint NOT NULL, version bigint NOT NULL,
    status text COLLATE "C" NOT NULL, step text COLLATE "C" NOT NULL, shape text COLLATE "C" NOT NULL,
    changed bigint NOT NULL, due bigint, state text,
    ready bigint, needs bigint NOT NULL, review boolean NOT NULL, ledger text NOT NULL,
    owner text COLLATE "C", orphaned boolean, claim bigint,
    PRIMARY KEY (saga, id)
) WITH (
    fillfactor = 80, vacuum_index_cleanup = on,
    autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000
);
-- The condition is always true. It keeps the planner from using this index to look up a key.
CREATE INDEX instances_group ON instances (status, saga, step, shape) WHERE status IS NOT NULL;
CREATE INDEX instances_due ON instances (due) WHERE due IS NOT NULL;
CREATE INDEX instances_ready ON instances (ready) WHERE ready IS NOT NULL;

-- Keyed by birth first, so that the entries of one batch land on the same few pages.
CREATE TABLE journal (
    saga text COLLATE "C" NOT NULL, id text COLLATE "C" NOT NULL,
    born bigint NOT NULL, position bigint NOT NULL,
    source text COLLATE "C", event_id text COLLATE "C", doc text NOT NULL,
    PRIMARY KEY (born, saga, id, position)
);

CREATE TABLE editions (
    saga text COLLATE "C", number bigint, doc text NOT NULL, PRIMARY KEY (saga, number)
);

CREATE TABLE workers (id text COLLATE "C" PRIMARY KEY, expires timestamptz NOT NULL);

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
