# Starts a throwaway PostgreSQL for the command that follows, unless DBLEASE_TEST_POSTGRES_URL names one.
WITH_POSTGRES := go run ./internal/testdb/withpostgres
TEST := go test -count=1 -timeout 30m
# SQLite's engine keeps its memory outside Go's heap, where the race detector sees nothing, so watching it only makes it slow.
RACE := -race -gcflags=modernc.org/sqlite/lib=-race=false
export GORACE ?= atexit_sleep_ms=0
# The conformance tests that make random choices. make soak gives them fresh seeds, and prints those.
RANDOMISED := Model|DirectPath|EverySlot|Tenants

.PHONY: test conformance soak bench
test:
	$(WITH_POSTGRES) sh -ec '$(TEST) $(RACE) ./...; $(TEST) -run Allocations ./lease; cd internal/peers; $(TEST) $(RACE) ./...'

conformance:
	$(WITH_POSTGRES) $(TEST) $(RACE) -run '$(ONLY)' ./internal/conformance ./pool/postgres/internal/catalog

soak:
	DBLEASE_SOAK=1 $(WITH_POSTGRES) sh -ec '$(TEST) -v -run Generated ./internal/oracle; \
		$(TEST) -tags soak -v -run "$(RANDOMISED)|MemoryStaysFlat" ./internal/conformance; \
		$(TEST) -v -run NeverHurts ./lease; $(TEST) -tags soak -run "ThreeProcesses|AJobCostsTheSame" ./lease/jobs; cd internal/peers; $(TEST) -v ./faults'

bench:
	cd internal/peers && go run ./compare $(ARGS)
