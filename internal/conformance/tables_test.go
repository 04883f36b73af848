package conformance

import (
	"context"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/pool"
)

// A write outdates the cached reads of the tables that it may have changed, and no others.

func TestPromise11OnlyReadersOfAWrittenTableAreOutdated(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{})
		f.MustExec("CREATE TABLE log (n INT); CREATE TABLE pets (owner INT REFERENCES users ON DELETE CASCADE); CREATE VIEW v AS SELECT * FROM pets")
		const pets = "SELECT count(*) FROM v"
		inTx := func(query string) func() {
			return func() { f.tx(t.Context(), func(ctx context.Context) { f.exec(ctx, query) }) }
		}
		alone := func(query string) func() { return func() { f.MustExec(query) } }
		for name, c := range map[string]struct {
			write func()
			hits  bool
		}{
			"another table":          {alone("INSERT INTO log VALUES (1)"), true},
			"in a transaction":       {inTx("UPDATE log SET n = 2"), true},
			"in a script":            {alone("BEGIN; DELETE FROM log; COMMIT"), true},
			"a transaction of reads": {inTx(pets), true},
			"a new parent":           {alone("INSERT INTO users (name) VALUES (NULL)"), true},
			"a cascade":              {inTx("DELETE FROM users WHERE id = 2"), false},
			"DDL":                    {alone("CREATE INDEX i ON log (n)"), false},
			"Raw":                    {func() { require.NoError(t, f.Raw(t.Context(), func(any) error { return nil })) }, false},
		} {
			f.subtest(name, func(t *testing.T, ctx context.Context) {
				f.text(ctx, pets)
				c.write()
				f.text(ctx, pets)
				require.Equal(t, c.hits, f.Totals(ctx).CacheHits == 1)
			})
		}
	})
}

func TestPromise10TheSameReadAtOnceIsSentOnce(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{})
		slow := "SELECT count(*) FROM (" + f.series(30_000, 1) + ") s"
		ask := func(t *testing.T, ctx context.Context) {
			var readers sync.WaitGroup
			for range 6 {
				readers.Go(func() { assert.NoError(t, f.QueryRowContext(ctx, slow).Scan(new(int))) })
			}
			readers.Wait()
			require.Equal(t, 1, f.Totals(ctx).Statements)
		}
		f.subtest("in turn", ask)
		f.subtest("on spares", func(t *testing.T, ctx context.Context) { f.tx(ctx, func(context.Context) { ask(t, ctx) }) })
	})
}
