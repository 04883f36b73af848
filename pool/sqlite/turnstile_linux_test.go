package sqlite

import (
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

func TestAProcessThatHasStoppedAtTheGateCostsOthersLittle(t *testing.T) {
	path := filepath.Join(t.TempDir(), "wal")
	stopped, err := os.Create(path)
	require.NoError(t, err)
	defer stopped.Close()
	require.True(t, lockByte(stopped, gateByte))
	synctest.Test(t, func(t *testing.T) {
		var turns turnstile
		defer turns.close()
		began := time.Now()
		for range 1000 {
			require.NoError(t, turns.enter(t.Context(), path, time.Hour))
			require.False(t, lockByte(stopped, writingByte))
			time.Sleep(time.Millisecond)
			turns.leave()
		}
		require.Less(t, time.Since(began), 1100*time.Millisecond) // on the test's own clock
	})
}
