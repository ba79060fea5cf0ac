-- A store that the last release of format version 1 wrote, from pg_dump --inserts --no-owner.
CREATE SCHEMA format_1;
CREATE FUNCTION format_1.refuse(code text) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
BEGIN
    RAISE 'A saga commit was decided on stale rows, and will be decided again' USING ERRCODE = code;
END
$$;
CREATE TABLE format_1.editions (
    saga text NOT NULL COLLATE pg_catalog."C",
    number bigint NOT NULL,
    doc text NOT NULL
);
CREATE TABLE format_1.events (
    "position" bigint NOT NULL,
    source text NOT NULL COLLATE pg_catalog."C",
    id text NOT NULL COLLATE pg_catalog."C",
    body text NOT NULL,
    "time" bigint,
    arrived bigint NOT NULL,
    correlation text COLLATE pg_catalog."C",
    causation text,
    headers text
);
CREATE TABLE format_1.instances (
    saga text NOT NULL COLLATE pg_catalog."C",
    id text NOT NULL COLLATE pg_catalog."C",
    born bigint NOT NULL,
    revision bigint NOT NULL,
    version bigint NOT NULL,
    status text NOT NULL COLLATE pg_catalog."C",
    step text NOT NULL COLLATE pg_catalog."C",
    shape text NOT NULL COLLATE pg_catalog."C",
    changed bigint NOT NULL,
    due bigint,
    state text,
    ready bigint,
    needs bigint NOT NULL,
    review boolean NOT NULL,
    ledger text NOT NULL,
    owner text COLLATE pg_catalog."C",
    orphaned boolean,
    claim bigint
)
WITH (fillfactor='80', vacuum_index_cleanup='on', autovacuum_vacuum_scale_factor='0', autovacuum_vacuum_threshold='10000');
CREATE TABLE format_1.journal (
    saga text NOT NULL COLLATE pg_catalog."C",
    id text NOT NULL COLLATE pg_catalog."C",
    born bigint NOT NULL,
    "position" bigint NOT NULL,
    source text COLLATE pg_catalog."C",
    event_id text COLLATE pg_catalog."C",
    doc text NOT NULL
);
ALTER TABLE format_1.events ALTER COLUMN "position" ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME format_1.positions
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE format_1.receipts (
    writer text NOT NULL COLLATE pg_catalog."C",
    serial bigint NOT NULL,
    at timestamp with time zone NOT NULL
)
WITH (fillfactor='10');
CREATE TABLE format_1.saga_store (
    format integer NOT NULL,
    id text DEFAULT gen_random_uuid() NOT NULL
);
CREATE UNLOGGED TABLE format_1.uptime (
    one boolean DEFAULT true NOT NULL,
    id text DEFAULT gen_random_uuid() NOT NULL
);
CREATE TABLE format_1.workers (
    id text NOT NULL COLLATE pg_catalog."C",
    expires timestamp with time zone NOT NULL
);
INSERT INTO format_1.editions VALUES ('puppet', 1073742080, '{"hash":"1e8da5dc512dd81c4db938fa7de66bf1","handled":"4ebf6ecade5904715e18b9c9be32b743","schemas":{"Opened":1,"Told":1,"Count":1,"Do":1},"outlines":[{"name":"puppet","version":1,"kind":"core","starts":[{"step":null,"kind":"start","label":"Opened","events":["Opened"],"then":"stay","target":null,"guarded":false,"position":0}],"events":["Opened","Told"],"commands":["Do"],"timers":["A","B"],"steps":[],"branches":[{"step":null,"kind":"on","label":"Told","events":["Told"],"then":"stay","target":null,"guarded":false,"position":0},{"step":null,"kind":"timeout","label":"A","events":[],"then":"stay","target":null,"guarded":false,"position":0},{"step":null,"kind":"timeout","label":"B","events":[],"then":"stay","target":null,"guarded":false,"position":0}],"rigid":false}]}');
INSERT INTO format_1.editions VALUES ('pay', 1073742080, '{"hash":"56eb18298cee6c547703d9798d35cad8","handled":"4ebf6ecade5904715e18b9c9be32b743","schemas":{"saga.Begun":1,"saga.CancelRequested":1,"saga.CommandFailed":1,"saga.FailedNoEffect":1,"saga.Resolved":1,"saga.RetryRequested":1,"saga.StepSucceeded":1,"saga.StepUndone":1,"saga.Succeeded":1,"Count":1,"saga.Finished":1,"saga.Phase":1,"saga.Run":1,"saga.RunStep":1,"saga.UndoStep":1},"outlines":[{"name":"pay","version":1,"kind":"transaction","starts":[{"step":null,"kind":"start","label":"saga.Begun","events":["saga.Begun"],"then":"goto","target":"charge","guarded":false,"position":0}],"events":["saga.Begun","saga.CancelRequested","saga.CommandFailed","saga.Resolved","saga.RetryRequested","saga.StepSucceeded","saga.StepUndone"],"commands":[],"timers":[],"steps":[{"name":"charge","branches":[],"kind":"command","undoable":true,"conditional":false}],"branches":[],"rigid":true}]}');
INSERT INTO format_1.events OVERRIDING SYSTEM VALUE VALUES (1, '', 'e1', '{"$type":"Opened","key":"done","send":["x"],"arm":[],"cancel":[],"end":true}', NULL, 1893456000000000, NULL, NULL, NULL);
INSERT INTO format_1.events OVERRIDING SYSTEM VALUE VALUES (2, '', 'e2', '{"$type":"Opened","key":"retrying","send":["down"],"arm":[],"cancel":[],"end":false}', NULL, 1893456000000000, NULL, NULL, NULL);
INSERT INTO format_1.events OVERRIDING SYSTEM VALUE VALUES (3, '', 'e3', '{"$type":"Opened","key":"armed","send":[],"arm":[["A",{"$type":"timedelta","$value":"3600"}]],"cancel":[],"end":false}', NULL, 1893456000000000, NULL, NULL, NULL);
INSERT INTO format_1.events OVERRIDING SYSTEM VALUE VALUES (4, '', 'e4', '{"$type":"Told","key":"early","send":[],"arm":[],"cancel":[],"end":false}', NULL, 1893456000000000, NULL, NULL, NULL);
INSERT INTO format_1.events OVERRIDING SYSTEM VALUE VALUES (5, '', 'e5', '{"$type":"Opened","key":"unsent","send":["y"],"arm":[],"cancel":[],"end":false}', NULL, 1893456000000000, NULL, NULL, NULL);
INSERT INTO format_1.instances VALUES ('puppet', 'armed', 1893456000000000, 1, 1, 'active', '', '[1,"8ad655f8d5e4",1073742080,"Count",["A"],[]]', 1893456000000000, 1893459600000000, '{"$type":"Count","inputs":1,"ended":false}', NULL, 0, false, '{"heard":1,"timers":{"A":[1893459600000000,"","e3",null,null]}}', NULL, NULL, NULL);
INSERT INTO format_1.instances VALUES ('puppet', 'done', 1893456000000000, 2, 1, 'completed', '', '[1,"8ad655f8d5e4",1073742080,"Count",[],["Do"]]', 1893456000000000, NULL, '{"$type":"Count","inputs":1,"ended":true}', NULL, 0, false, '{"ended":true,"heard":1}', NULL, false, 0);
INSERT INTO format_1.instances VALUES ('puppet', 'retrying', 1893456000000000, 2, 2, 'active', '', '[1,"8ad655f8d5e4",1073742080,"Count",[],["Do"]]', 1893456000000000, NULL, '{"$type":"Count","inputs":1,"ended":false}', 1893456000866156, 0, false, '{"heard":1,"unsent":1,"outbox":1,"attempts":1,"retry_at":1893456000866156}', NULL, false, 1);
INSERT INTO format_1.instances VALUES ('pay', 'unknown', 1893456000000000, 3, 3, 'parked', 'charge', '[1,"9f71602d10af",1073742080,"saga.Run",[],[]]', 1893456000000000, NULL, '{"$type":"saga.Run","id":"unknown","phase":"unknown","entity":{"$type":"Count","inputs":0,"ended":false},"step":"charge","key":"a724d11f269517679fba1e34a434c1b4","finished":[],"reason":null,"doubt":"Step ''charge'' may or may not have run: ConnectionError: no answer","repeatable":false,"cancelled":false,"hints":{}}', -574567296303423488, 0, true, '{"heard":2,"attention":"Step ''charge'' may or may not have run: ConnectionError: no answer","doubted_at":1893456000000000,"review_at":-574567296303423488,"review_key":"a724d11f269517679fba1e34a434c1b4"}', NULL, false, 1);
INSERT INTO format_1.instances VALUES ('puppet', 'early', 1893456000000000, 1, 1, 'early', '', '[0,"",1073742080,"",[],[]]', 1893456000000000, NULL, NULL, NULL, 0, false, '{"early":true}', NULL, NULL, NULL);
INSERT INTO format_1.instances VALUES ('puppet', 'unsent', 1893456000000000, 1, 1, 'active', '', '[1,"8ad655f8d5e4",1073742080,"Count",[],["Do"]]', 1893456000000000, NULL, '{"$type":"Count","inputs":1,"ended":false}', -574567296303423479, 0, false, '{"heard":1,"unsent":1,"outbox":1}', NULL, NULL, NULL);
INSERT INTO format_1.journal VALUES ('puppet', 'done', 1893456000000000, 1, '', 'e1', '{"kind":"applied","at":1893456000000000,"effects":[{"issue":{"$type":"Do","key":"done","what":"x"}}],"state":{"$type":"Count","inputs":1,"ended":true}}');
INSERT INTO format_1.journal VALUES ('puppet', 'retrying', 1893456000000000, 1, '', 'e2', '{"kind":"applied","at":1893456000000000,"effects":[{"issue":{"$type":"Do","key":"retrying","what":"down"}}],"state":{"$type":"Count","inputs":1,"ended":false}}');
INSERT INTO format_1.journal VALUES ('puppet', 'armed', 1893456000000000, 1, '', 'e3', '{"kind":"applied","at":1893456000000000,"effects":[{"arm":"A","due":1893459600000000,"after":3600000000}],"state":{"$type":"Count","inputs":1,"ended":false}}');
INSERT INTO format_1.journal VALUES ('pay', 'unknown', 1893456000000000, 1, NULL, NULL, '{"kind":"applied","at":1893456000000000,"effects":[{"issue":{"$type":"saga.RunStep","step":"charge","entity":{"$type":"Count","inputs":0,"ended":false}},"request_id":"a724d11f269517679fba1e34a434c1b4"}],"state":{"$type":"saga.Run","id":"unknown","phase":"started","entity":{"$type":"Count","inputs":0,"ended":false},"step":"charge","key":"a724d11f269517679fba1e34a434c1b4","finished":[],"reason":null,"doubt":null,"repeatable":false,"cancelled":false,"hints":{}},"step":"charge","input":{"$type":"saga.Begun","saga_id":"unknown","entity":{"$type":"Count","inputs":0,"ended":false}},"meta":["begin","unknown","",null,1893456000000000,null,null,null]}');
INSERT INTO format_1.journal VALUES ('puppet', 'retrying', 1893456000000000, 2, NULL, NULL, '{"kind":"failed","at":1893456000000000,"call":{"attempt":1,"started":1893456000000000,"ended":1893456000000000},"trouble":{"subject":"Do","class":"ConnectionError","error":"ConnectionError: secret detail","traceback":"Traceback (most recent call last):\n  File \"occurrent_saga/runtime/crew.py\", line 48, in perform\n    result, deadline = handler.fn(call.command, call.context()), None\n                       ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"tests/runtime/support.py\", line 82, in __call__\n    return self.script[command.what](command, context) if command.what in self.script else None\n           ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"tests/runtime/support.py\", line 90, in boom\n    raise ConnectionError(\"secret detail\")\nConnectionError: secret detail\n"}}');
INSERT INTO format_1.journal VALUES ('pay', 'unknown', 1893456000000000, 2, NULL, NULL, '{"kind":"failed","at":1893456000000000,"step":"charge","call":{"attempt":1,"started":1893456000000000,"ended":1893456000000000},"trouble":{"subject":"saga.RunStep","class":"ConnectionError","error":"ConnectionError: no answer","traceback":"Traceback (most recent call last):\n  File \"occurrent_saga/runtime/crew.py\", line 48, in perform\n    result, deadline = handler.fn(call.command, call.context()), None\n                       ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"occurrent_saga/dsl/transaction.py\", line 196, in <lambda>\n    return lambda command, context: fn(command.entity, context)\n                                    ^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"app.py\", line 8, in lost\n    def lost(*_): raise ConnectionError(\"no answer\")\n                  ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\nConnectionError: no answer\n"}}');
INSERT INTO format_1.journal VALUES ('pay', 'unknown', 1893456000000000, 3, NULL, NULL, '{"kind":"applied","at":1893456000000000,"effects":[],"state":{"$type":"saga.Run","id":"unknown","phase":"unknown","entity":{"$type":"Count","inputs":0,"ended":false},"step":"charge","key":"a724d11f269517679fba1e34a434c1b4","finished":[],"reason":null,"doubt":"Step ''charge'' may or may not have run: ConnectionError: no answer","repeatable":false,"cancelled":false,"hints":{}},"step":"charge","input":{"$type":"saga.CommandFailed","command":{"$type":"saga.RunStep","step":"charge","entity":{"$type":"Count","inputs":0,"ended":false}},"reason":"ConnectionError: no answer","certain":false},"meta":["reply","bad0d721baad8367ea72e6f155572678-0","",1893456000000000,1893456000000000,"unknown","a724d11f269517679fba1e34a434c1b4",null],"call":{"attempt":1,"started":1893456000000000,"ended":1893456000000000}}');
INSERT INTO format_1.journal VALUES ('puppet', 'early', 1893456000000000, 1, '', 'e4', '{"kind":"early","at":1893456000000000}');
INSERT INTO format_1.journal VALUES ('puppet', 'unsent', 1893456000000000, 1, '', 'e5', '{"kind":"applied","at":1893456000000000,"effects":[{"issue":{"$type":"Do","key":"unsent","what":"y"}}],"state":{"$type":"Count","inputs":1,"ended":false}}');
INSERT INTO format_1.receipts VALUES ('64aa8cd9768f40bb95230eca5d13f3ca-140031690111872', 9, '2027-01-04 13:11:05.311172+00');
INSERT INTO format_1.saga_store VALUES (1, '81051f34-3902-45ba-804b-a40e06268b69');
INSERT INTO format_1.uptime VALUES (true, '8dd6d101-355d-44b1-bcf9-d5568b8e86ad');
SELECT pg_catalog.setval('format_1.positions', 5, true);
ALTER TABLE ONLY format_1.editions
    ADD CONSTRAINT editions_pkey PRIMARY KEY (saga, number);
ALTER TABLE ONLY format_1.events
    ADD CONSTRAINT events_pkey PRIMARY KEY ("position");
ALTER TABLE ONLY format_1.instances
    ADD CONSTRAINT instances_pkey PRIMARY KEY (saga, id);
ALTER TABLE ONLY format_1.journal
    ADD CONSTRAINT journal_pkey PRIMARY KEY (born, saga, id, "position");
ALTER TABLE ONLY format_1.receipts
    ADD CONSTRAINT receipts_pkey PRIMARY KEY (writer);
ALTER TABLE ONLY format_1.uptime
    ADD CONSTRAINT uptime_pkey PRIMARY KEY (one);
ALTER TABLE ONLY format_1.workers
    ADD CONSTRAINT workers_pkey PRIMARY KEY (id);
CREATE INDEX events_correlation ON format_1.events USING btree (correlation, "position") WHERE (correlation IS NOT NULL);
CREATE UNIQUE INDEX events_id ON format_1.events USING btree (id, source);
CREATE INDEX instances_due ON format_1.instances USING btree (due) WHERE (due IS NOT NULL);
CREATE INDEX instances_group ON format_1.instances USING btree (status, saga, step, shape) WHERE (status IS NOT NULL);
CREATE INDEX instances_ready ON format_1.instances USING btree (ready) WHERE (ready IS NOT NULL);
