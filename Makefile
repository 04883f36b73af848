# Starts a throwaway PostgreSQL for the command that follows, unless DBLEASE_TEST_POSTGRES_URL names one.
WITH_POSTGRES := go run ./internal/testdb/withpostgres
TEST := go test -count=1 -timeout 30m
# The conformance tests that make random choices. make soak gives them fresh seeds, and prints those.
RANDOMISED := Model|DirectPath|EverySlot|Tenants

.PHONY: test conformance soak bench
test:
	$(WITH_POSTGRES) sh -ec '$(TEST) -race ./...; $(TEST) -run Allocations ./lease; cd internal/peers; $(TEST) -race ./...'

conformance:
	$(WITH_POSTGRES) $(TEST) -race -run '$(ONLY)' ./internal/conformance

soak:
	DBLEASE_SOAK=1 $(WITH_POSTGRES) sh -ec '$(TEST) -v -run Generated ./internal/oracle; \
		$(TEST) -tags soak -v -run "$(RANDOMISED)|MemoryStaysFlat" ./internal/conformance; \
		$(TEST) -tags soak -run "ThreeProcesses|AJobCostsTheSame" ./lease/jobs; cd internal/peers; $(TEST) -v ./faults'

bench:
	cd internal/peers && go run ./compare $(ARGS)
