package conformance

import (
	"context"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
)

// TestWhatSafetyCosts counts the round trips that docs/performance.md gives under that heading.
func TestWhatSafetyCosts(t *testing.T) {
	t.Parallel()
	proxy := testdb.Through(t, testdb.Postgres.URL(t))
	f := open(t, testdb.Postgres, pool.Config{URL: proxy.URL, Size: 1}, withSettings())
	f.MustExec(`CREATE TABLE visits (n int);
		CREATE FUNCTION pass() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
		CREATE TRIGGER pass BEFORE INSERT ON visits FOR EACH ROW EXECUTE FUNCTION pass();
		CREATE TABLE audited (n int);
		CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN EXECUTE 'SELECT 1'; RETURN NEW; END $$;
		CREATE TRIGGER audit BEFORE INSERT ON audited FOR EACH ROW EXECUTE FUNCTION audit();
		CREATE FUNCTION steady() RETURNS int STABLE LANGUAGE plpgsql AS 'BEGIN RETURN 1; END'`)
	read := func(ctx context.Context) { f.text(lease.Uncached(ctx), nameOf, 1) }
	thenRead := func(query string, args ...any) func(context.Context) {
		return func(ctx context.Context) {
			f.exec(ctx, query, args...)
			read(ctx)
		}
	}
	for name, c := range map[string]struct {
		trips int
		work  func(context.Context)
	}{
		"a write, then a read":           {2, thenRead(rename, "ann", 1)},
		"the same with a trigger":        {2, thenRead("INSERT INTO visits VALUES ($1)", 1)},
		"a trigger that is in doubt":     {2, func(ctx context.Context) { f.exec(ctx, "INSERT INTO audited VALUES ($1)", 1) }},
		"that write, then a read":        {4, thenRead("INSERT INTO audited VALUES ($1)", 1)},
		"SET, then a read":               {4, thenRead("SET TIME ZONE 'Asia/Tokyo'")},
		"a literal that means the clock": {2, func(ctx context.Context) { f.text(ctx, "SELECT 'now'::timestamptz > $1", "2020-01-01") }},
		"a function for two tenants": {2, func(ctx context.Context) {
			f.text(with(ctx, "timezone", "UTC"), "SELECT steady()")
			f.text(with(ctx, "timezone", "Asia/Tokyo"), "SELECT steady()")
		}},
		"Raw": {3, func(ctx context.Context) {
			require.NoError(t, f.Raw(ctx, func(native any) error {
				_, err := native.(*pgx.Conn).Exec(ctx, "SELECT 1")
				return err
			}))
		}},
	} {
		whole := func() {
			f.request(c.work)
			f.request(read) // which waits for any reset
		}
		whole()
		whole()
		assert.Equal(t, c.trips, proxy.Trips(whole)-1, name)
	}
}
