package reqcache

import (
	"database/sql"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestBoundsAgeAndVersion(t *testing.T) {
	c := New[int](&Config{MaxEntries: 2, MaxBytes: 100})
	has := func(key string, now Stamp) bool {
		_, ok := c.Get([]byte(key), now)
		return ok
	}
	for _, key := range []string{"a", "b", "c"} {
		c.Put([]byte(key), 1, 10, Stamp{})
	}
	require.Equal(t, []bool{false, true, true}, []bool{has("a", Stamp{}), has("b", Stamp{}), has("c", Stamp{})})
	c.Put([]byte("huge"), 1, 100, Stamp{})
	require.True(t, has("b", Stamp{}) && !has("huge", Stamp{}))
	c.Put([]byte("big"), 1, 95, Stamp{})
	require.True(t, has("big", Stamp{Time: time.Second - 1}) && !has("c", Stamp{}))
	require.False(t, has("big", Stamp{Time: time.Second}) || has("big", Stamp{Version: 1}))

	c.Put([]byte("new"), 1, 1, Stamp{Version: 2})
	c.Put([]byte("late"), 1, 1, Stamp{Version: 1})
	require.False(t, has("late", Stamp{Version: 2}) || has("big", Stamp{Version: 2}))

	for i := range 100_000 {
		c.Put(fmt.Append(nil, i%50_000), i, i%40, Stamp{Version: 2})
		require.True(t, len(c.entries) <= 2 && c.bytes <= 100)
	}
}

func TestKeysAreExact(t *testing.T) {
	type id int64
	one, at := "1", time.Unix(1, 0).UTC()
	seen := map[string]any{}
	for _, value := range []any{
		nil, 1, "1", 1.0, float32(1), true, false, uint(1), id(1), []byte("1"), []byte{}, []byte(nil), &one, (*string)(nil),
		at, at.Add(1), at.In(time.FixedZone("", 60)), []string{"ab", "c"}, []string{"a", "bc"}, [1]byte{1},
		sql.NullString{}, sql.NullString{Valid: true}, []any{nil}, []any{},
	} {
		key, ok := AppendValue(nil, value)
		require.True(t, ok, "%#v", value)
		require.NotContains(t, seen, string(key), "%#v", value)
		seen[string(key)] = value
	}
	loop := []any{nil}
	loop[0] = loop
	for i, value := range []any{map[string]int{}, struct{}{}, func() {}, []any{struct{}{}}, loop} {
		_, ok := AppendValue(nil, value)
		require.False(t, ok, i)
	}
}
