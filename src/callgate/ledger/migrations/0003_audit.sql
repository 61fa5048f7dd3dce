-- Digests by which the chain vouches for calls and messages. Rows of format 1 have none.
ALTER TABLE callgate_events ADD COLUMN vouches TEXT;
ALTER TABLE callgate_runs ADD COLUMN unchained TEXT;
ALTER TABLE callgate_said ADD COLUMN hash TEXT;
