// Package clients tests dblease under the routers, mappers and tools that its users already have. The settings here
// are the ones that docs/migrating.md gives.
package clients

//go:generate go run github.com/sqlc-dev/sqlc/cmd/sqlc@v1.31.1 generate -f sqlc/sqlc.yaml
