# Starts a throwaway PostgreSQL for the command that follows, unless DBLEASE_TEST_POSTGRES_URL names one.
WITH_POSTGRES := go run ./internal/testdb/withpostgres
TEST := go test -count=1 -timeout 30m

.PHONY: test bench
test:
	$(WITH_POSTGRES) sh -ec '$(TEST) -race ./...; $(TEST) -run Allocations ./lease'

bench:
	cd internal/peers && go run ./compare $(ARGS)
