package jobs

import (
	"context"
	"testing"
	"time"
	_ "time/tzdata"

	"github.com/stretchr/testify/require"
)

func TestCronTimes(t *testing.T) {
	zone, err := time.LoadLocation("America/New_York")
	require.NoError(t, err)
	for _, c := range [][]string{ // the spec, a start, and the times after it
		{"30 2 * * *", "2026-03-07 12:00 EST", "2026-03-08 03:30 EDT", "2026-03-09 02:30 EDT"},
		{"30 1 * * *", "2026-10-31 12:00 EDT", "2026-11-01 01:30 EDT", "2026-11-02 01:30 EST"},
		{"30 * * * *", "2026-11-01 00:45 EDT", "2026-11-01 01:30 EDT", "2026-11-01 01:30 EST", "2026-11-01 02:30 EST"},
		{"0 0 3 * MON", "2026-06-01 12:00 EDT", "2026-06-03 00:00 EDT", "2026-06-08 00:00 EDT"},
	} {
		const layout = "2006-01-02 15:04 MST"
		times, err := parseCalendar(c[0], zone)
		require.NoError(t, err)
		at, err := time.ParseInLocation(layout, c[1], zone)
		require.NoError(t, err)
		for _, want := range c[2:] {
			at = times.after(at)
			require.Equal(t, want, at.Format(layout), c[0])
		}
	}
	kind := echo(inMemory(t).runner(Config{}), "a", nil)
	for _, bad := range []string{"", "@daily", "* * * * * *", "61 * * * *", "0 0 30 2 *", "TZ=UTC * * * *"} {
		require.ErrorContains(t, kind.Cron(bad, nil, ""), "is refused", bad)
	}
}

func TestCronAddsOneJobForATimeThatARunnerSaw(t *testing.T) {
	eachQueue(t, func(t *testing.T, f *fixture) {
		last := time.Now().Add(-time.Hour)
		for _, running := range []bool{false, true, true} {
			r := f.runner(Config{})
			require.NoError(t, echo(r, "a", nil).Cron("* * * * *", nil, ""))
			if running { // and one that has only just started has missed that time
				r.schedules[0].coming = last
			}
			wait, err := f.queue.beat(t.Context(), f.DB, r.schedules[0])
			require.NoError(t, err)
			require.LessOrEqual(t, wait, time.Minute)
			if running {
				require.Equal(t, []Count{{Kind: "a", Due: 1}}, f.counts())
			} else {
				require.Empty(t, f.counts())
			}
		}
	})
}

func TestAtMostOneCopyWaitsAndARetrySilencesNone(t *testing.T) {
	eachQueue(t, func(t *testing.T, f *fixture) {
		r, gate := f.runner(Config{Backoff: time.Hour, Grace: -1}), make(chan struct{})
		Register(r, "a", func(ctx context.Context, _ int) error {
			select {
			case <-gate:
			case <-ctx.Done():
			}
			return errExited
		}).Every(time.Millisecond, 0)
		f.start(r)
		f.awaitCounts(Count{Kind: "a", Due: 1, Running: 1})
		require.Never(t, func() bool { return f.counts()[0].Due > 1 }, 50*time.Millisecond, 10*time.Millisecond)
		gate <- struct{}{}
		f.awaitCounts(Count{Kind: "a", Due: 1, Delayed: 1, Running: 1})
	})
}
