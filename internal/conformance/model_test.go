package conformance

import (
	"context"
	"database/sql"
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/anishathalye/porcupine"
	"github.com/jmoiron/sqlx"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/reqcache"
)

// step is a statement, or with a body a transaction.
type step struct {
	Query     string
	Args      []any
	Elsewhere bool // another lease runs it
	Body      []step
	Commit    bool
}

func steps(b testdb.Backend, depth int) *rapid.Generator[[]step] {
	return rapid.SliceOfN(rapid.Custom(func(t *rapid.T) step {
		id, name := rapid.IntRange(1, 4).Draw(t, "id"), rapid.SampledFrom([]string{"ann", "x", "y"}).Draw(t, "name")
		read := step{Query: nameOf, Args: []any{id%2 + 1}}
		options := []step{
			read, read, read, {Query: count}, {Query: count},
			{Query: rename + " RETURNING id", Args: []any{name, id}},
			{Query: rename, Args: []any{name, id}, Elsewhere: depth == 0},
			{Query: "INSERT INTO users VALUES ($1, $2)", Args: []any{id, name}},
			{Query: "WITH x AS (SELECT 1) DELETE FROM users WHERE id = $1", Args: []any{id}},
			{Query: b.Pick("PRAGMA case_sensitive_like = ", "SET enable_seqscan = ") + strconv.Itoa(id%2)},
			{Query: b.Pick(count+" WHERE name LIKE 'ANN'", "SHOW enable_seqscan")},
			{Query: "CREATE TEMP TABLE users AS SELECT 1 AS id, 'shadow' AS name"},
		}
		if depth < 2 && rapid.IntRange(0, 5).Draw(t, "nest") == 0 {
			return step{Body: steps(b, depth+1).Draw(t, "body"), Commit: rapid.Bool().Draw(t, "commit")}
		}
		return rapid.SampledFrom(options).Draw(t, "step")
	}), 1, 12-4*depth)
}

// machine runs programs, and notes every answer.
type machine struct {
	on, elsewhere sqlx.QueryerContext
	inTx          func(ctx context.Context, depth int, body func(context.Context) error) error
	trace         []string
}

func (m *machine) run(ctx context.Context, depth int, program []step) {
	for i, s := range program {
		if s.Body != nil {
			err := m.inTx(ctx, depth, func(ctx context.Context) error {
				m.run(ctx, depth+1, s.Body)
				if s.Commit {
					return nil
				}
				return errUndo
			})
			m.trace = append(m.trace, fmt.Sprint("committed: ", err == nil))
			continue
		}
		var values []string
		var err error
		switch db, direct := m.on.(*lease.DB); {
		case s.Elsewhere:
			err = sqlx.SelectContext(context.Background(), m.elsewhere, &values, s.Query, s.Args...)
		case direct && i%2 == 0:
			err = db.SelectContext(ctx, &values, s.Query, s.Args...)
		default:
			err = sqlx.SelectContext(ctx, m.on, &values, s.Query, s.Args...)
		}
		m.trace = append(m.trace, fmt.Sprint(s.Query, s.Args, values, err != nil, dberrors.Code(err)))
	}
}

// plainRun is the model: database/sql, with a new connection for each lease.
func plainRun(t require.TestingT, db *sqlx.DB, program []step) []string {
	ctx := context.Background()
	conn, err := db.Connx(ctx)
	require.NoError(t, err)
	defer conn.Close()
	var tx *sql.Tx
	m := &machine{on: conn, elsewhere: db}
	m.inTx = func(ctx context.Context, depth int, body func(context.Context) error) (err error) {
		if depth == 0 {
			tx, err = conn.BeginTx(ctx, nil)
			require.NoError(t, err)
			err = body(ctx)
			if err == nil {
				return tx.Commit()
			}
			require.NoError(t, tx.Rollback())
			return err
		}
		_, err = tx.Exec("SAVEPOINT s")
		if err != nil {
			return err
		}
		err = body(ctx)
		if err == nil {
			_, err = tx.Exec("RELEASE s")
		}
		if err != nil {
			_, undo := tx.Exec("ROLLBACK TO s; RELEASE s")
			require.NoError(t, undo)
		}
		return err
	}
	m.run(ctx, 0, program)
	return m.trace
}

func TestModelCacheOnOffAndPlainAgree(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		on := open(t, b, pool.Config{Size: 2})
		off := open(t, b, pool.Config{Size: 2}, lease.WithCache(reqcache.Config{Disabled: true}))
		plain := open(t, b, pool.Config{}).outside()
		plain.SetMaxIdleConns(0)
		rapid.Check(t, func(t *rapid.T) {
			for _, db := range []*sqlx.DB{on.DB.DB, off.DB.DB, plain} {
				db.MustExec("DELETE FROM users; INSERT INTO users VALUES (1, 'ann'), (2, 'bob')")
			}
			for _, program := range rapid.SliceOfN(steps(b, 0), 1, 3).Draw(t, "leases") {
				want := plainRun(t, plain, program)
				for _, f := range []*fixture{on, off} {
					m := &machine{on: f.DB, elsewhere: f.DB}
					m.inTx = func(ctx context.Context, _ int, body func(context.Context) error) error {
						return f.InTx(ctx, nil, body)
					}
					f.request(func(ctx context.Context) { m.run(ctx, 0, program) })
					require.Equal(t, want, m.trace)
				}
			}
		})
		require.Positive(t, on.LeaseStats().CacheHits)
		require.Zero(t, off.LeaseStats().CacheHits)
	})
}

// The model is a counter. A write takes effect before it returns, and a read may give no less than what has taken
// effect. It may give more: promise 11 does not hide a write that has committed and is about to return.
func TestPromise11UnderConcurrency(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{})
		f.MustExec("CREATE TABLE c (n INT); INSERT INTO c VALUES (0)")
		var clock atomic.Int64
		var mu sync.Mutex
		var history []porcupine.Operation
		record := func(ctx context.Context, write bool, inTx bool) {
			query, n, call := "SELECT n FROM c", 0, clock.Add(1)
			if write {
				query = "UPDATE c SET n = n + 1 RETURNING n"
			}
			run := func(ctx context.Context) error { return f.GetContext(ctx, &n, query) }
			if inTx {
				assert.NoError(t, f.InTx(ctx, nil, run))
			} else {
				assert.NoError(t, run(ctx))
			}
			returned := clock.Add(1)
			mu.Lock()
			defer mu.Unlock()
			history = append(history, porcupine.Operation{Input: write, Output: n, Call: call, Return: returned})
		}
		var clients sync.WaitGroup
		for client := range 4 {
			clients.Go(func() {
				f.request(func(ctx context.Context) {
					for i := range 400 {
						write := i%10 == client
						record(ctx, write, write && i%20 < 10)
					}
				})
			})
		}
		clients.Wait()
		require.Positive(t, f.LeaseStats().CacheHits)
		require.True(t, porcupine.CheckOperations(porcupine.Model{
			Init: func() any { return 0 },
			Step: func(state, write, n any) (bool, any) {
				if write.(bool) {
					return n == state.(int)+1, n
				}
				return n.(int) >= state.(int), state
			},
		}, history))
	})
}
