package conformance

import (
	"context"
	"database/sql"
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/pool"
)

var errUndo = errors.New("undo")

func TestPromise04NobodyJoinsByAccident(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{Size: 2})
		f.request(func(outer context.Context) {
			var finished context.Context
			f.tx(outer, func(ctx context.Context) {
				finished = ctx
				f.exec(ctx, addUser, "di")
				require.Equal(t, []string{"4", "3"}, []string{f.text(ctx, count), f.text(outer, count)})
				require.Equal(t, 1, f.inUse(), "the spare has gone back")

				tx := f.MustBeginTx(outer, &sql.TxOptions{ReadOnly: true})
				var n int
				require.NoError(t, tx.GetContext(ctx, &n, count))
				require.Equal(t, 3, n, "a Tx outranks the call's context")
				require.NoError(t, tx.Rollback())
			})
			require.Equal(t, "4", f.text(outer, count))
			require.ErrorIs(t, f.try(finished, count), sql.ErrTxDone)
			require.ErrorIs(t, f.InTx(finished, nil, nil), sql.ErrTxDone)

			f.exec(outer, f.setState())
			f.tx(outer, func(context.Context) { require.ErrorIs(t, f.try(outer, count), dberrors.ErrLeaseOccupied) })
		})
	})
}

func TestPromise04Savepoints(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{Size: 1})
		var ran []string
		note := func(ctx context.Context, name string) {
			f.exec(ctx, addUser, name)
			f.AfterCommit(ctx, func() { ran = append(ran, name+f.text(t.Context(), count)) })
		}
		f.tx(t.Context(), func(outer context.Context) {
			note(outer, "d")
			f.tx(outer, func(ctx context.Context) {
				note(ctx, "e")
				require.ErrorIs(t, f.try(outer, count), dberrors.ErrLeaseOccupied)
			})
			require.Error(t, f.InTx(outer, nil, func(ctx context.Context) error {
				f.tx(ctx, func(ctx context.Context) { note(ctx, "undone") })
				return f.try(ctx, addUser, "ann")
			}))
			require.Panics(t, func() { f.tx(outer, func(ctx context.Context) { note(ctx, "panicked"); panic("boom") }) })
			tx := f.MustBeginTx(outer, nil)
			tx.MustExec(addUser, "rolled back")
			require.NoError(t, tx.Rollback())
			note(outer, "f")
			tx = f.MustBeginTx(outer, nil)
			tx.MustExec(addUser, "never finished")
			t.Cleanup(func() { _ = tx.Rollback() })
			require.Empty(t, ran)
		})
		require.Equal(t, []string{"ann", "bob", "cy", "d", "e", "f"}, f.names())
		require.Equal(t, []string{"d6", "e6", "f6"}, ran)
		note(t.Context(), "g")
		require.Equal(t, "g7", ran[3])
	})
}

func TestTransactionOptions(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{Size: 1})
		write := func(ctx context.Context) error { return f.try(ctx, addUser, testdb.Name()) }
		readOnly := &sql.TxOptions{ReadOnly: true}
		f.run(func(ctx context.Context) {
			require.Equal(t, f.Pick("8", "25006"), dberrors.Code(f.InTx(ctx, readOnly, write)))
			f.tx(ctx, func(ctx context.Context) {
				require.Equal(t, f.Pick("8", "25006"), dberrors.Code(f.InTx(ctx, readOnly, write)))
				require.NoError(t, f.InTx(ctx, readOnly, func(ctx context.Context) error { return f.try(ctx, count) }))
				require.ErrorContains(t, f.InTx(ctx, &sql.TxOptions{Isolation: sql.LevelSerializable}, write), "isolation")
				require.NoError(t, write(ctx))
			})
			require.ErrorContains(t, f.InTx(ctx, &sql.TxOptions{Isolation: sql.LevelLinearizable}, write), "Linearizable")
			snapshot := &sql.TxOptions{Isolation: sql.LevelRepeatableRead, ReadOnly: true}
			require.NoError(t, f.InTx(ctx, snapshot, func(ctx context.Context) error {
				require.Equal(t, "4", f.text(ctx, count))
				f.outside().MustExec(addUser, "unseen")
				require.Equal(t, "4", f.text(ctx, count))
				return nil
			}))
		})
	})
}

func TestPromise16AllOrNothing(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{Size: 1})
		f.exec(t.Context(), "CREATE TABLE pets (owner INT REFERENCES users DEFERRABLE INITIALLY DEFERRED)")
		unasked := f.Pick("INSERT OR ROLLBACK", "INSERT") + " INTO users (name) VALUES ('ann')"
		for name, spoil := range map[string]func(context.Context, context.CancelFunc){
			"the engine rolls back": func(ctx context.Context, _ context.CancelFunc) { _ = f.try(ctx, unasked) },
			"a ROLLBACK statement":  func(ctx context.Context, _ context.CancelFunc) { f.exec(ctx, "ROLLBACK") },
			"the commit fails":      func(ctx context.Context, _ context.CancelFunc) { f.exec(ctx, "INSERT INTO pets VALUES (999)") },
			"the context ends":      func(_ context.Context, cancel context.CancelFunc) { cancel() },
			"a write is cancelled": func(ctx context.Context, _ context.CancelFunc) {
				err := f.try(shortly(t, ctx), "UPDATE users SET name = ("+f.endless()+") || '' WHERE id = 1")
				require.ErrorIs(t, err, context.DeadlineExceeded)
			},
		} {
			f.subtest(name, func(t *testing.T, ctx context.Context) {
				cancellable, cancel := context.WithCancel(ctx)
				defer cancel()
				require.Error(t, f.InTx(cancellable, nil, func(ctx context.Context) error {
					f.exec(ctx, addUser, "before")
					f.AfterCommit(ctx, func() { t.Error("AfterCommit ran: " + name) })
					spoil(ctx, cancel)
					_ = f.try(ctx, addUser, "after") // careless code goes on
					return nil
				}), name)
				require.Equal(t, "3", f.text(ctx, count), name)
			})
		}
		f.subtest("in a transaction from a BEGIN statement", func(t *testing.T, ctx context.Context) {
			f.exec(ctx, "BEGIN")
			require.Error(t, f.try(ctx, unasked))
			require.Error(t, f.try(ctx, addUser, "after"))
			f.exec(ctx, "ROLLBACK")
			require.Equal(t, "3", f.text(ctx, count))
		})
	})
}

func TestTwoTransactionsThatEachNeedASpare(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{Size: 2, Timeout: 200 * time.Millisecond})
		var begun, requests sync.WaitGroup
		begun.Add(2)
		failures := make(chan error, 2)
		for range 2 {
			requests.Go(func() {
				f.request(func(outer context.Context) {
					err := f.InTx(outer, &sql.TxOptions{ReadOnly: true}, func(context.Context) error {
						begun.Done()
						begun.Wait()
						return f.try(outer, count)
					})
					failures <- err
				})
			})
		}
		requests.Wait()
		named := 0
		for range 2 {
			timeout, ok := errors.AsType[*dberrors.ConnectionTimeout](<-failures)
			if ok && len(timeout.Holders) == 2 && timeout.Holders[0].InTx && timeout.Holders[1].InTx {
				named++
			}
		}
		require.Positive(t, named)
		require.Zero(t, f.inUse())
	})
}

func TestAfterRollbackRunsExactlyWhenAfterCommitDoesNot(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, b, pool.Config{Size: 1})
		f.MustExec("CREATE TABLE pets (owner INT REFERENCES users DEFERRABLE INITIALLY DEFERRED)")
		var ran []string
		watch := func(ctx context.Context) {
			f.AfterCommit(ctx, func() { ran = append(ran, "commit") })
			f.AfterRollback(ctx, func() { ran = append(ran, "rollback") })
		}
		nested := func(inner, outer error) func(context.Context) error {
			return func(ctx context.Context) error {
				_ = f.InTx(ctx, nil, func(ctx context.Context) error { watch(ctx); return inner })
				return outer
			}
		}
		for name, c := range map[string]struct {
			fn   func(context.Context) error
			want string
		}{
			"a commit":                   {func(ctx context.Context) error { watch(ctx); return nil }, "commit"},
			"an error":                   {func(ctx context.Context) error { watch(ctx); return errUndo }, "rollback"},
			"a panic":                    {func(ctx context.Context) error { watch(ctx); panic("boom") }, "rollback"},
			"a commit that fails":        {func(ctx context.Context) error { watch(ctx); return f.try(ctx, "INSERT INTO pets VALUES (9)") }, "rollback"},
			"a savepoint that fails":     {nested(errUndo, nil), "rollback"},
			"a savepoint that is undone": {nested(nil, errUndo), "rollback"},
			"a savepoint that is kept":   {nested(nil, nil), "commit"},
		} {
			f.subtest(name, func(t *testing.T, ctx context.Context) {
				ran = nil
				defer func() { _ = recover(); require.Equal(t, []string{c.want}, ran) }()
				_ = f.InTx(ctx, nil, c.fn)
			})
		}
	})
}
