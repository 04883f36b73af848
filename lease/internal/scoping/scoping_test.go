package scoping

import (
	"context"
	"errors"
	"testing"

	"github.com/jmoiron/sqlx"
	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease/internal/fakepool"
	"github.com/dblease/dblease/pool"
)

func TestEachWayAppliesAKeyAtItsOwnMoment(t *testing.T) {
	for pooling, want := range map[bool][]string{
		false: {"a", "begun", "RESET", "bad", "RESET", "b", "begun"},
		true:  {"begun", "a", "begun", "bad", "begun", "b"},
	} {
		var sent []string
		p := fakepool.New(pool.Config{TransactionPooling: pooling})
		p.OnExec = func(_ context.Context, query string) error {
			if sent = append(sent, query); query == "bad" {
				return errors.New(query)
			}
			return nil
		}
		way := New(p.Info(), func(ctx context.Context, conn sqlx.ExecerContext, key string) error {
			_, err := conn.ExecContext(ctx, key)
			return err
		})
		conn, _ := p.TryAcquire(t.Context())
		s := &Session{Conn: conn}
		for _, key := range []string{"a", "bad", "b"} {
			err := way.Switch(t.Context(), s, key, false, false)
			if err == nil {
				sent = append(sent, "begun")
				err = way.Begun(t.Context(), s, false)
			}
			require.Equal(t, key == "bad", err != nil)
		}
		require.Equal(t, want, sent)
		require.Equal(t, pooling, way.Allow(pool.State) != nil)
	}
}
