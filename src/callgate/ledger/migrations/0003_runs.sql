-- The console masks a conversation's secrets in all of its texts, and finds them without reading its other calls.
CREATE INDEX callgate_calls_with_secrets ON callgate_calls (tenant, conversation)
    WHERE masked IS NOT NULL OR arguments IS NULL AND given IS NOT NULL;

-- The console shows a conversation's turns a page at a time.
CREATE INDEX callgate_runs_by_conversation ON callgate_runs (tenant, conversation, created_at);
