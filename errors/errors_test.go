package errors

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func ExampleConnectionTimeout() {
	fmt.Println(&ConnectionTimeout{Waited: 5 * time.Second, Size: 1, Waiting: 3, Holders: []Holder{
		{Name: "GET /export", Held: 9 * time.Second, Idle: 8 * time.Second, LastSQL: "SELECT * FROM files WHERE id = ?"},
	}})
	// Output: dblease: timed out waiting for a connection after 5s: the pool of 1 is in use and 3 more wait. Holders: "GET /export" (held 9s, idle 8s, last SQL: SELECT * FROM files WHERE id = ?). Holders are idle: call Yield before slow work, or set ReclaimIdle (DATABASE_POOL_RECLAIM_MS); failing that, raise DATABASE_POOL_SIZE
}

func TestALargePoolIsSummarised(t *testing.T) {
	e := &ConnectionTimeout{Size: 200}
	for i := range 200 {
		e.Holders = append(e.Holders, Holder{Name: fmt.Sprint("job ", min(i, 50)), InTx: true})
	}
	require.Regexp(t, `Holders: 150 × "job 50".*; and 43 more\. Keep transactions short`, e.Error())
	require.Less(t, len(e.Error()), 1000)
}

type quoting struct{}

func (quoting) Error() string    { return "key (hunter2) is locked" }
func (quoting) SQLState() string { return "40P01" }

func TestBusyGivesOnlyTheCode(t *testing.T) {
	err := &Busy{Err: quoting{}}
	require.ErrorIs(t, err, quoting{})
	require.Contains(t, err.Error(), "40P01")
	require.NotContains(t, err.Error(), "hunter2")
}
