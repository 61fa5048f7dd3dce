-- One text for SQLite and PostgreSQL. Times are seconds since 1970 on the database's clock.
-- A user with no tenant has the tenant ''. JSON is kept as text, so key order and escapes survive.

-- Every change to a user's conversations, runs and calls first locks this row.
CREATE TABLE callgate_users (
    tenant TEXT NOT NULL,
    id TEXT NOT NULL,
    started BIGINT NOT NULL DEFAULT 0,
    recent TEXT NOT NULL DEFAULT '',
    alerted INTEGER NOT NULL DEFAULT 0,
    blocked_until DOUBLE PRECISION,
    PRIMARY KEY (tenant, id)
) {compact};

CREATE TABLE callgate_conversations (
    tenant TEXT NOT NULL,
    id TEXT NOT NULL,
    user_id TEXT NOT NULL,
    created_at DOUBLE PRECISION NOT NULL,
    run_id TEXT,
    untrusted TEXT,
    untrusted_call TEXT,
    halted TEXT,
    start INTEGER NOT NULL,
    prefix TEXT,
    summary TEXT,
    summarised INTEGER NOT NULL,
    owed TEXT,
    offered TEXT,
    PRIMARY KEY (tenant, id)
) {compact};

CREATE TABLE callgate_runs (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL,
    conversation TEXT NOT NULL,
    user_id TEXT NOT NULL,
    actor TEXT NOT NULL,
    door TEXT NOT NULL,
    created_at DOUBLE PRECISION NOT NULL,
    updated_at DOUBLE PRECISION NOT NULL,
    status TEXT NOT NULL,
    reason TEXT,
    text TEXT,
    agent TEXT,
    message_digest TEXT,
    options TEXT,
    steps INTEGER NOT NULL,
    calls INTEGER NOT NULL,
    failures INTEGER NOT NULL,
    seconds DOUBLE PRECISION NOT NULL,
    usage TEXT,
    owner TEXT,
    due_at DOUBLE PRECISION,
    events INTEGER NOT NULL,
    head TEXT NOT NULL,
    trace TEXT,
    purged_at DOUBLE PRECISION
);
CREATE INDEX callgate_runs_by_time ON callgate_runs (created_at);
CREATE INDEX callgate_runs_by_answer ON callgate_runs (message_digest) WHERE door = 'loop';
CREATE INDEX callgate_runs_due ON callgate_runs (due_at) WHERE due_at IS NOT NULL;

-- The key stops two owners from both adding the next turn, and so a second result for one call.
CREATE TABLE callgate_messages (
    tenant TEXT NOT NULL,
    conversation TEXT NOT NULL,
    position INTEGER NOT NULL,
    run_id TEXT NOT NULL,
    created_at DOUBLE PRECISION NOT NULL,
    role TEXT NOT NULL,
    api TEXT NOT NULL,
    items TEXT,
    step INTEGER,
    calls INTEGER NOT NULL,
    seconds DOUBLE PRECISION,
    usage TEXT,
    CONSTRAINT callgate_one_message_a_position PRIMARY KEY (tenant, conversation, position)
);

CREATE TABLE callgate_calls (
    id TEXT PRIMARY KEY,
    run_id TEXT NOT NULL,
    position INTEGER NOT NULL,
    step INTEGER NOT NULL,
    tenant TEXT NOT NULL,
    conversation TEXT NOT NULL,
    user_id TEXT NOT NULL,
    tool TEXT NOT NULL,
    created_at DOUBLE PRECISION NOT NULL,
    state TEXT NOT NULL,
    effect TEXT,
    provider_id TEXT,
    definition TEXT,
    fingerprint TEXT,
    business_key TEXT,
    amounts TEXT,
    untrusted TEXT,
    rule TEXT,
    asks TEXT,
    expires_at DOUBLE PRECISION,
    approver TEXT,
    approver_roles TEXT,
    repeats TEXT,
    owner TEXT,
    lease_until DOUBLE PRECISION,
    attempts INTEGER NOT NULL,
    started_at DOUBLE PRECISION,
    seconds DOUBLE PRECISION,
    taints INTEGER NOT NULL,
    reason TEXT,
    given TEXT,
    arguments TEXT,
    masked TEXT,
    result TEXT,
    output TEXT
);
CREATE UNIQUE INDEX callgate_calls_by_run ON callgate_calls (run_id, position);
-- A provider pairs results by this id, so it may stand once in a conversation.
CREATE UNIQUE INDEX callgate_one_call_a_provider_id ON callgate_calls (tenant, conversation, provider_id);
CREATE INDEX callgate_calls_by_user ON callgate_calls (tenant, user_id, tool, started_at);
CREATE INDEX callgate_calls_by_tool ON callgate_calls (tool, started_at);
CREATE INDEX callgate_calls_open ON callgate_calls (tenant, conversation)
    WHERE state IN ('proposed', 'waiting', 'approved', 'running', 'unknown');
CREATE INDEX callgate_repeats ON callgate_calls (repeats) WHERE repeats IS NOT NULL;
-- The last word on "one write for each business key". The key's digest covers the tenant and the tool.
CREATE UNIQUE INDEX callgate_one_write_a_key ON callgate_calls (business_key)
    WHERE business_key IS NOT NULL AND state IN ('running', 'unknown', 'done');

-- One hash chain for each run, so that no lock is shared by all runs.
CREATE TABLE callgate_events (
    id {serial},
    run_id TEXT NOT NULL,
    position INTEGER NOT NULL,
    time DOUBLE PRECISION NOT NULL,
    kind TEXT NOT NULL,
    outcome TEXT NOT NULL,
    request_id TEXT NOT NULL,
    tenant TEXT NOT NULL,
    conversation TEXT NOT NULL,
    user_id TEXT NOT NULL,
    call_id TEXT,
    tool TEXT,
    rule TEXT,
    approver TEXT,
    seconds DOUBLE PRECISION,
    ip TEXT,
    arguments TEXT,
    reason TEXT,
    salt TEXT,
    digest TEXT NOT NULL,
    hash TEXT NOT NULL
);
CREATE UNIQUE INDEX callgate_events_by_run ON callgate_events (run_id, position);
CREATE INDEX callgate_alerts ON callgate_events (id) WHERE kind = 'alert';

CREATE TABLE callgate_breakers (
    tenant TEXT NOT NULL,
    tool TEXT NOT NULL,
    failures INTEGER NOT NULL,
    open_until DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (tenant, tool)
);

-- Who may use the HTTP service. Scopes and roles are words joined by line feeds.
CREATE TABLE callgate_keys (
    id TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    scope_lines TEXT NOT NULL,
    role_lines TEXT NOT NULL,
    tenant TEXT,
    created_at DOUBLE PRECISION NOT NULL,
    expires_at DOUBLE PRECISION,
    revoked_at DOUBLE PRECISION,
    secret_hash TEXT,
    signing_secret TEXT
);

-- Nonces and idempotency keys. The primary key lets one request through, whichever instance it reaches.
CREATE TABLE callgate_requests (
    id TEXT PRIMARY KEY,
    fingerprint TEXT NOT NULL,
    ref TEXT NOT NULL,
    expires_at DOUBLE PRECISION NOT NULL
) {compact};
CREATE INDEX callgate_requests_by_expiry ON callgate_requests (expires_at);

-- Who is signed in to the console. The id is a digest of the browser's secret.
CREATE TABLE callgate_sessions (
    id TEXT PRIMARY KEY,
    key_id TEXT NOT NULL,
    expires_at DOUBLE PRECISION NOT NULL
);
