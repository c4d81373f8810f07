-- Revision 2 only adds to the tables, so that nodes of earlier releases go on working with them.
ALTER TABLE oncewire_schema ADD revision INTEGER NOT NULL DEFAULT 2;

ALTER TABLE oncewire_outbox ADD headers TEXT;
ALTER TABLE oncewire_outbox ADD priority INTEGER;
ALTER TABLE oncewire_outbox ADD delay_ms INTEGER;
ALTER TABLE oncewire_inbox ADD headers TEXT;

CREATE TRIGGER oncewire_check_headers BEFORE INSERT ON oncewire_outbox
WHEN coalesce(NEW.headers, NEW.priority, NEW.delay_ms) IS NOT NULL
BEGIN
    SELECT CASE
        WHEN typeof(NEW.priority) NOT IN ('integer', 'null') OR NEW.priority NOT BETWEEN -128 AND 127
            THEN RAISE(ABORT, 'a priority is from -128 to 127')
        WHEN typeof(NEW.delay_ms) NOT IN ('integer', 'null') OR NEW.delay_ms NOT BETWEEN 0 AND 316224000000
            THEN RAISE(ABORT, 'a delay is from 0 to ten years, in whole ms')
        WHEN NEW.headers IS NULL THEN NULL
        WHEN typeof(NEW.headers) != 'text' OR NOT json_valid(NEW.headers) OR json_type(NEW.headers) != 'object'
            THEN RAISE(ABORT, 'headers are a JSON object')
        WHEN length(CAST(NEW.headers AS BLOB)) > 16384
            THEN RAISE(ABORT, 'headers have at most 16 KiB')
        WHEN EXISTS (SELECT 1 FROM json_each(NEW.headers) WHERE length(key) > 63)
            THEN RAISE(ABORT, 'the name of a header has at most 63 characters')
    END;
END;

-- A node of an earlier release would drop a row's headers. It is known by not raising `writes`, and
-- is shut out of a producer from the first row that has any.
ALTER TABLE oncewire_producers ADD has_headers INTEGER NOT NULL DEFAULT 0;
ALTER TABLE oncewire_producers ADD writes INTEGER NOT NULL DEFAULT 0;

-- Such a row is noted as it comes. Any trigger on DELETE would double the cost of deleting a row.
CREATE TRIGGER oncewire_note_headers AFTER INSERT ON oncewire_outbox
WHEN coalesce(NEW.headers, NEW.priority, NEW.delay_ms) IS NOT NULL
BEGIN
    INSERT INTO oncewire_producers (producer, head, state) SELECT NEW.producer, 0, x''
    WHERE NOT EXISTS (SELECT 1 FROM oncewire_producers WHERE producer = NEW.producer);
    UPDATE oncewire_producers SET has_headers = 1 WHERE producer = NEW.producer AND NOT has_headers;
END;

CREATE TRIGGER oncewire_note_updated_headers AFTER UPDATE ON oncewire_outbox
WHEN coalesce(NEW.headers, NEW.priority, NEW.delay_ms) IS NOT NULL
BEGIN
    INSERT INTO oncewire_producers (producer, head, state) SELECT NEW.producer, 0, x''
    WHERE NOT EXISTS (SELECT 1 FROM oncewire_producers WHERE producer = NEW.producer);
    UPDATE oncewire_producers SET has_headers = 1 WHERE producer = NEW.producer AND NOT has_headers;
END;

CREATE TRIGGER oncewire_refuse_old_node BEFORE UPDATE OF head, state ON oncewire_producers
WHEN OLD.has_headers AND NEW.writes = OLD.writes
BEGIN
    SELECT RAISE(ABORT, 'this producer has ops with headers, which this oncewire cannot send: upgrade it');
END;

CREATE INDEX oncewire_parked_by_consumer ON oncewire_parked (consumer);
