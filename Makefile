# Starts a throwaway PostgreSQL for the command that follows, unless DBLEASE_TEST_POSTGRES_URL names one.
WITH_POSTGRES := go run ./internal/testdb/withpostgres

.PHONY: test
test:
	$(WITH_POSTGRES) go test -race -count=1 -timeout 30m ./...
