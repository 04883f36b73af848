package sqlite

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestOnlyLoopFreeStatementsGoUnwatched(t *testing.T) {
	p, err := Open(t.Context(), pool.Config{URL: ":memory:", Size: 1})
	require.NoError(t, err)
	db := lease.New(p)
	defer db.Close()
	db.MustExec(`CREATE TABLE t (id INTEGER PRIMARY KEY, u UNIQUE, n); INSERT INTO t VALUES (1, 1, 1);
		CREATE VIEW v AS SELECT id FROM t`)
	for query, want := range map[string]bool{
		"SELECT id FROM v WHERE id = ?": true, "SELECT n FROM t WHERE u = ?": true,
		"SELECT id FROM t WHERE n = ?": false, "SELECT count(*) + ? FROM t": false,
	} {
		for range 3 * explainAfter {
			require.NoError(t, db.GetContext(t.Context(), new(int), query, 1))
		}
		s, _ := p.conns[0].kept.Get(query)
		require.Equal(t, want, s.bounded, query)
	}
	db.MustExec(`DROP VIEW v;
		CREATE VIEW v AS WITH RECURSIVE s(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM s) SELECT count(*) AS id FROM s`)
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	require.ErrorIs(t, db.GetContext(ctx, new(int), "SELECT id FROM v WHERE id = ?", 1), context.DeadlineExceeded)
}
