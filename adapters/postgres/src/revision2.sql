-- Revision 2 only adds to the tables, so that nodes of earlier releases go on working with them.
-- It rewrites and scans no table that applications write.
ALTER TABLE oncewire_outbox
    ADD headers JSONB,
    ADD priority INTEGER,
    ADD delay_ms BIGINT,
    ADD CONSTRAINT "a priority is from -128 to 127" CHECK (priority BETWEEN -128 AND 127) NOT VALID,
    ADD CONSTRAINT "a delay is from 0 to ten years, in whole ms" CHECK (delay_ms BETWEEN 0 AND 316224000000) NOT VALID,
    ADD CONSTRAINT "headers are a JSON object" CHECK (jsonb_typeof(headers) = 'object') NOT VALID,
    ADD CONSTRAINT "headers have at most 16 KiB" CHECK (length(convert_to(headers::text, 'UTF8')) <= 16384) NOT VALID,
    ADD CONSTRAINT "the name of a header has at most 63 characters"
        CHECK (NOT headers @? '$.keyvalue().key ? (@ like_regex ".{64}" flag "s")') NOT VALID;
ALTER TABLE oncewire_inbox ADD headers JSONB;

-- A writer notifies only while the outbox's listener sleeps, and holds a lock that says so until it
-- commits. Whoever has dropped the trigger, so as to use PREPARE TRANSACTION, does not get it back.
CREATE OR REPLACE FUNCTION oncewire_hint() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_try_advisory_xact_lock_shared(hashtextextended(NEW.producer, 4294967296 + TG_RELID::bigint)),
        pg_notify('oncewire', NEW.producer);
    RETURN NULL;
END $$;

DO $$
BEGIN
    IF EXISTS (SELECT FROM pg_trigger WHERE tgrelid = 'oncewire_outbox'::regclass AND tgname = 'oncewire_hint') THEN
        DROP TRIGGER oncewire_hint ON oncewire_outbox;
        CREATE TRIGGER oncewire_hint AFTER INSERT ON oncewire_outbox FOR EACH ROW
        WHEN (NOT pg_try_advisory_xact_lock_shared(hashtextextended(NEW.producer, -1 - NEW.tableoid::bigint)))
        EXECUTE FUNCTION oncewire_hint();
    END IF;
END $$;

-- A node of an earlier release would drop a row's headers. It is known by not raising `writes`, and
-- is shut out of a producer from the first row that has any.
ALTER TABLE oncewire_producers
    ADD has_headers BOOLEAN NOT NULL DEFAULT false,
    ADD writes BIGINT NOT NULL DEFAULT 0;

CREATE FUNCTION oncewire_note_headers() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    UPDATE oncewire_producers SET has_headers = true WHERE producer = OLD.producer AND NOT has_headers;
    RETURN NULL;
END $$;
CREATE TRIGGER oncewire_note_headers AFTER DELETE ON oncewire_outbox FOR EACH ROW
WHEN (num_nonnulls(OLD.headers, OLD.priority, OLD.delay_ms) > 0) EXECUTE FUNCTION oncewire_note_headers();

CREATE FUNCTION oncewire_refuse_old_node() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE 'this producer has ops with headers, which this oncewire cannot send: upgrade it';
END $$;
CREATE TRIGGER oncewire_refuse_old_node BEFORE UPDATE OF head, state ON oncewire_producers FOR EACH ROW
WHEN (OLD.has_headers AND NEW.writes = OLD.writes) EXECUTE FUNCTION oncewire_refuse_old_node();

CREATE INDEX oncewire_parked_by_consumer ON oncewire_parked (consumer);

ALTER TABLE oncewire_schema ADD revision BIGINT NOT NULL DEFAULT 2;
