package main

import (
	"context"
	"fmt"

	"github.com/dblease/dblease/lease"
)

const schema = `
CREATE TABLE IF NOT EXISTS authors (id %[1]s, name TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS posts (id %[1]s, author_id BIGINT NOT NULL REFERENCES authors, title TEXT NOT NULL, body TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS comments (id %[1]s, post_id BIGINT NOT NULL REFERENCES posts, body TEXT NOT NULL);
CREATE INDEX IF NOT EXISTS comments_by_post ON comments (post_id, id);
CREATE TABLE IF NOT EXISTS submissions (digest TEXT PRIMARY KEY, post_id BIGINT)`

const seed = `
INSERT INTO authors (name) VALUES ('Editor'), ('Guest writer');
INSERT INTO posts (author_id, title, body) VALUES
	(1, 'One connection a request', 'It is taken at the first query and returned when the handler ends.'),
	(2, 'Five posts, two authors', 'The list looks up each author in a loop. Three lookups come from the cache.'),
	(1, 'Writes invalidate', 'A read that follows a write sees it.'),
	(2, 'Overload is an answer', 'A full pool gives a 503, and the log says who holds it.'),
	(1, 'The same code on PostgreSQL', 'Set DATABASE_URL and start again.');
INSERT INTO comments (post_id, body) VALUES (1, 'First!')`

// migrate creates and fills the tables if they are missing. Several processes may run it at once.
func migrate(ctx context.Context, db *lease.DB) error {
	return db.InTx(ctx, nil, func(ctx context.Context) error {
		script := fmt.Sprintf(schema, "INTEGER PRIMARY KEY")
		if db.Info().Backend == "postgres" {
			script = "SELECT pg_advisory_xact_lock(1);" + fmt.Sprintf(schema, "BIGSERIAL PRIMARY KEY")
		}
		if _, err := db.ExecContext(ctx, script); err != nil {
			return err
		}
		var authors int
		if err := db.GetContext(ctx, &authors, "SELECT count(*) FROM authors"); err != nil || authors > 0 {
			return err
		}
		_, err := db.ExecContext(ctx, seed)
		return err
	})
}
