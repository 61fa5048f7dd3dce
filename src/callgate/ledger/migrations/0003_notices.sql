-- Who is to be told of waiting calls, unknown calls and alerts. Only the processes that deliver know the URLs.
CREATE TABLE callgate_receivers (
    id TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    seen_at DOUBLE PRECISION NOT NULL,
    resume_at DOUBLE PRECISION NOT NULL,
    disabled INTEGER NOT NULL,
    failing INTEGER NOT NULL,
    given_up BIGINT NOT NULL,
    failed_at DOUBLE PRECISION,
    last_error TEXT
);

-- The outbox: each row says that a receiver has yet to be told of an audit event.
CREATE TABLE callgate_notices (
    run_id TEXT NOT NULL,
    position INTEGER NOT NULL,
    receiver_id TEXT NOT NULL,
    created_at DOUBLE PRECISION NOT NULL,
    due_at DOUBLE PRECISION NOT NULL,
    failures INTEGER NOT NULL DEFAULT 0,
    owner TEXT,
    PRIMARY KEY (run_id, position, receiver_id)
) {compact};
CREATE INDEX callgate_notices_due ON callgate_notices (receiver_id, due_at);
