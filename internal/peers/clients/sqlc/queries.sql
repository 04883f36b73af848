-- name: AuthorName :one
SELECT name FROM authors WHERE id = sqlc.arg(id);

-- name: AuthorNames :many
SELECT name FROM authors ORDER BY id;

-- name: RenameAuthor :one
UPDATE authors SET name = sqlc.arg(name) WHERE id = sqlc.arg(id) RETURNING name;

-- name: AddAuthor :exec
INSERT INTO authors (id, name) VALUES (sqlc.arg(id), sqlc.arg(name));
