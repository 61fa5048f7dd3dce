-- Each person's own answers, for the console. An event of format 1 has its cause as its rule.
CREATE INDEX callgate_answers ON callgate_events (approver, id)
    WHERE approver IS NOT NULL AND (kind = 'approval' OR kind = 'call'
        AND (outcome IN ('approved', 'rejected', 'replaced') OR coalesce(cause, rule) = 'resolved'));
