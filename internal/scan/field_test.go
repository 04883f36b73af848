package scan

import (
	"math"
	"reflect"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAnIntegerFitsOnlyAFieldThatCanHoldIt(t *testing.T) {
	edges := []int64{math.MinInt64, math.MaxInt64}
	for bit := range 63 {
		edges = append(edges, 1<<bit-1, 1<<bit, -1<<bit, -1<<bit-1)
	}
	for _, zero := range []any{0, int8(0), int16(0), int32(0), int64(0), uint(0), uint8(0), uint16(0), uint32(0), uint64(0), 0.0, false, "", []byte{}} {
		v := reflect.ValueOf(zero)
		f := newField(v.Type(), nil)
		for _, n := range edges {
			want := v.CanInt() && !v.OverflowInt(n) || v.CanUint() && n >= 0 && !v.OverflowUint(uint64(n)) || v.CanFloat() ||
				v.Kind() == reflect.Bool && (n == 0 || n == 1)
			require.Equal(t, want, f.fits(n), "%d in a %T", n, zero)
		}
	}
}
