-- The keys that keep-alive has pinned on each cache, as JSON, and when the last of their periods ends.
CREATE TABLE pins (
    cache TEXT PRIMARY KEY,
    until INTEGER NOT NULL,
    body TEXT NOT NULL
);
