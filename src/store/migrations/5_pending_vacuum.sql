-- Has a row while the file or its WAL may still hold bytes that a migration has replaced.
CREATE TABLE pending_vacuum (
    id INTEGER PRIMARY KEY CHECK (id = 1)
);
