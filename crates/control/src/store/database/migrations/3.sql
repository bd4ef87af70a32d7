-- The new tables may exist: an earlier version's dump made with `pg_dump --clean` doesn't drop them.

-- A replica's `name` is SERVICE/INSTANCE, and the first half of its `holder` is its join token's ID.
ALTER TABLE nodes ADD COLUMN replica_of TEXT;
-- Its latest connection to the control plane.
ALTER TABLE nodes ADD COLUMN session BIGINT NOT NULL DEFAULT 0;
ALTER TABLE nodes ADD COLUMN source TEXT NOT NULL DEFAULT '';
CREATE INDEX replicas_of_services ON nodes (replica_of);

-- What an enroller may invite, as JSON.
ALTER TABLE grants ADD COLUMN scope TEXT NOT NULL DEFAULT '';

CREATE TABLE IF NOT EXISTS join_tokens (
    id TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    labels TEXT NOT NULL,
    expires_at BIGINT NOT NULL,
    max_uses BIGINT,
    networks TEXT NOT NULL,
    seal TEXT NOT NULL, -- on the secret and the columns above
    name_seal TEXT NOT NULL, -- on the ID and the name, for those who don't have the secret
    created_by TEXT NOT NULL,
    uses BIGINT NOT NULL DEFAULT 0,
    closed BIGINT NOT NULL DEFAULT 0, -- revoked or used up
    active_at BIGINT NOT NULL DEFAULT 0, -- when a replica last came or went
    endpoints TEXT NOT NULL DEFAULT '[]' -- of the replica that last went
);
CREATE INDEX IF NOT EXISTS join_tokens_by_name ON join_tokens (name);

-- Replicas that vanished. They may only be cut off, so they are kept until they can no longer come back.
CREATE TABLE IF NOT EXISTS dropped_replicas (
    holder TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    seal TEXT NOT NULL,
    expires_at BIGINT NOT NULL
);
CREATE INDEX IF NOT EXISTS dropped_replicas_by_expiry ON dropped_replicas (expires_at);

-- Connections that were still open when their node made another.
CREATE TABLE IF NOT EXISTS earlier_sessions (
    holder TEXT NOT NULL,
    session BIGINT NOT NULL,
    replica TEXT NOT NULL,
    source TEXT NOT NULL,
    position BIGINT NOT NULL, -- the most that its node counts as having confirmed
    answered BIGINT NOT NULL, -- since then, so it is another process
    seen_at BIGINT NOT NULL,
    PRIMARY KEY (holder, session)
);

-- A time that has surely been reached. It follows the clock, but no faster than time passes.
ALTER TABLE fleet ADD COLUMN trusted_time BIGINT NOT NULL DEFAULT 0;
-- The latest time on any replica's clock since dates were last corrected.
ALTER TABLE fleet ADD COLUMN latest_time BIGINT NOT NULL DEFAULT 0;
-- The latest time at which a certificate was issued ahead of the trusted time.
ALTER TABLE fleet ADD COLUMN latest_issue BIGINT NOT NULL DEFAULT 0;
UPDATE fleet SET trusted_time = COALESCE((SELECT MAX(seen_at) FROM replicas), (SELECT MAX(at) FROM audit), 0);

-- So that a page reads no finding that it doesn't return, and counting reads no body.
DROP INDEX findings_by_risk;
CREATE INDEX findings_by_risk ON findings (risk, seen_at, id);
CREATE INDEX findings_by_tenant ON findings (tenant, risk, seen_at, id, status);

-- So that counting takes no longer as findings grow.
CREATE TABLE IF NOT EXISTS finding_counts (
    tenant TEXT NOT NULL,
    risk BIGINT NOT NULL,
    status TEXT NOT NULL,
    findings BIGINT NOT NULL,
    PRIMARY KEY (tenant, risk, status)
);
DELETE FROM finding_counts;
INSERT INTO finding_counts SELECT tenant, risk, status, COUNT(*) FROM findings GROUP BY 1, 2, 3;

-- The generation of the fleet's latest key set, or 0 until it has a root key.
ALTER TABLE fleet ADD COLUMN key_version BIGINT NOT NULL DEFAULT 0;
CREATE TABLE IF NOT EXISTS key_sets (
    generation BIGINT PRIMARY KEY,
    signed TEXT NOT NULL
);
-- A key that a replica holds in memory alone, and the next generation's files encrypted to it.
ALTER TABLE replicas ADD COLUMN delivery_key TEXT NOT NULL DEFAULT '';
CREATE TABLE IF NOT EXISTS key_deliveries (
    replica TEXT PRIMARY KEY,
    files TEXT NOT NULL
);
-- After a rotation, a token is valid only with the newest generation's seal on its own.
CREATE TABLE IF NOT EXISTS current_tokens (
    seal TEXT PRIMARY KEY,
    newest_seal TEXT NOT NULL
);
-- Digests of the keys by which a node is known once its CAs have been replaced.
ALTER TABLE nodes ADD COLUMN standby_keys TEXT NOT NULL DEFAULT '';
ALTER TABLE nodes ADD COLUMN standby_seal TEXT NOT NULL DEFAULT '';

CREATE INDEX alerts_by_time ON alerts (at);
-- Alerts that the webhook hasn't yet accepted.
CREATE TABLE IF NOT EXISTS alert_queue (
    id TEXT PRIMARY KEY,
    at BIGINT NOT NULL,
    body TEXT NOT NULL, -- as it is sent
    attempts BIGINT NOT NULL,
    due_at BIGINT NOT NULL -- put off while a replica is sending it
);

-- The counts of `traffic` again, summed for each step of the dashboard's charts. They are rebuilt when empty.
CREATE TABLE IF NOT EXISTS traffic_sums (
    step BIGINT NOT NULL,
    at BIGINT NOT NULL,
    outcome TEXT NOT NULL,
    safe_key_exchange BIGINT NOT NULL,
    safe_authentication BIGINT NOT NULL,
    downgrade BIGINT NOT NULL,
    tenant TEXT NOT NULL,
    service TEXT NOT NULL,
    key_exchange TEXT NOT NULL,
    signature TEXT NOT NULL,
    count BIGINT NOT NULL,
    -- In this order, a chart is summed with no sorting.
    PRIMARY KEY (
        step, at, outcome, safe_key_exchange, safe_authentication, downgrade,
        tenant, service, key_exchange, signature
    )
);
DELETE FROM traffic_sums;

-- The service map.
CREATE TABLE IF NOT EXISTS edges (
    node TEXT NOT NULL, -- that reported it; replicas share their service's name
    service TEXT NOT NULL,
    far_end TEXT NOT NULL, -- empty for clients with no certificate
    outbound BIGINT NOT NULL,
    tenant TEXT NOT NULL,
    key_exchange TEXT NOT NULL,
    security BIGINT NOT NULL,
    last_seen BIGINT NOT NULL,
    count BIGINT NOT NULL,
    PRIMARY KEY (node, service, far_end, outbound, tenant, key_exchange, security)
);

-- What the dashboard groups, filters and searches by. An empty `search` is filled in at the next start.
ALTER TABLE sightings ADD COLUMN peer TEXT NOT NULL DEFAULT '';
ALTER TABLE sightings ADD COLUMN tenant TEXT NOT NULL DEFAULT '';
ALTER TABLE sightings ADD COLUMN service TEXT NOT NULL DEFAULT '';
ALTER TABLE sightings ADD COLUMN security BIGINT NOT NULL DEFAULT 0;
ALTER TABLE sightings ADD COLUMN search TEXT NOT NULL DEFAULT '';
CREATE INDEX sightings_by_peer ON sightings (peer, tenant);
-- So that a start finds those without reading the table.
CREATE INDEX sightings_to_index ON sightings (holder, digest) WHERE search = '';

-- The same for findings, where it is `entry` that is empty at first. An endpoint's findings share one.
ALTER TABLE findings ADD COLUMN entry TEXT NOT NULL DEFAULT '';
ALTER TABLE findings ADD COLUMN name TEXT NOT NULL DEFAULT '';
ALTER TABLE findings ADD COLUMN search TEXT NOT NULL DEFAULT '';
-- So that a search reads no body.
CREATE INDEX findings_by_entry ON findings (entry, risk, seen_at, tenant, status, name, search, id);

-- A digest of the sender and its scanner's name, and what that scanner would see again.
ALTER TABLE findings ADD COLUMN scanner TEXT NOT NULL DEFAULT '';
ALTER TABLE findings ADD COLUMN observation TEXT NOT NULL DEFAULT '';
ALTER TABLE findings ADD COLUMN probed_at BIGINT NOT NULL DEFAULT 0; -- by the scanner's own clock
CREATE INDEX findings_by_scanner ON findings (scanner, observation);

-- Browsers that are signed in to the dashboard.
CREATE TABLE IF NOT EXISTS sign_ins (
    id TEXT PRIMARY KEY, -- the SHA-256 of the cookie
    name TEXT NOT NULL,
    role TEXT NOT NULL,
    grant_seal TEXT NOT NULL, -- empty for OpenID Connect
    began_at BIGINT NOT NULL,
    expires_at BIGINT NOT NULL,
    seal TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS sign_ins_by_name ON sign_ins (name);

-- So that the cleanup every ten minutes reads only what it changes. Before this time, `traffic` is by the hour.
ALTER TABLE fleet ADD COLUMN aged_until BIGINT NOT NULL DEFAULT 0;
CREATE INDEX findings_by_sending ON findings (sent_at);
