package fresh

import (
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease/pool"
)

func TestAnAnswerIsGoodUntilOneOfItsTablesChanges(t *testing.T) {
	all := pool.AllTables()
	for _, c := range []struct {
		read, written pool.Tables
		good          bool
	}{
		{pool.Tables{1, 2}, pool.Tables{3}, true}, {pool.Tables{1, 2}, pool.Tables{3, 2}, false}, {pool.Tables{1}, all, false},
		{all, pool.Tables{3}, false}, {all, nil, true}, {pool.Tables{1}, pool.Tables{1 + buckets}, false},
	} {
		var log Log
		log.Mark(c.read)
		asOf, reach := log.Now(), pool.Reach{Tables: c.read, Outdated: new(atomic.Bool)}
		log.Mark(c.written)
		require.Equal(t, c.good, log.Good(asOf, reach), c)
		require.True(t, log.Good(log.Now(), reach))
		reach.Outdated.Store(true)
		require.False(t, log.Good(log.Now(), reach))
	}
}
