-- name: AuthorsIn :many
SELECT * FROM authors WHERE id = ANY (sqlc.arg(ids)::bigint[]) ORDER BY id;

-- name: RenameAuthors :batchexec
UPDATE authors SET name = sqlc.arg(name) WHERE id = sqlc.arg(id);

-- name: CopyAuthors :copyfrom
INSERT INTO authors (id, name) VALUES ($1, $2);
