package jobs

import (
	"cmp"
	"context"
	"fmt"
	"testing"
	"time"
	_ "time/tzdata"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/pool"
)

func TestCronTimes(t *testing.T) {
	const newYork, santiago, lordHowe = "America/New_York", "America/Santiago", "Australia/Lord_Howe"
	for _, c := range [][]string{ // the zone, the spec, a start, and the times after it
		{newYork, "30 2 * * *", "2026-03-07 12:00 -0500", "2026-03-08 03:30 -0400", "2026-03-09 02:30 -0400"},
		{newYork, "30 2 * * *", "2026-03-08 03:10 -0400", "2026-03-08 03:30 -0400"},
		{newYork, "15,45 2 * * *", "2026-03-07 12:00 -0500", "2026-03-08 03:15 -0400", "2026-03-08 03:45 -0400", "2026-03-09 02:15 -0400"},
		{newYork, "15,45 2,3 * * *", "2026-03-07 12:00 -0500", "2026-03-08 03:15 -0400", "2026-03-08 03:45 -0400", "2026-03-09 02:15 -0400"},
		{newYork, "30 1 * * *", "2026-10-31 12:00 -0400", "2026-11-01 01:30 -0400", "2026-11-02 01:30 -0500"},
		{newYork, "30 1 * * *", "2026-11-01 01:10 -0500", "2026-11-02 01:30 -0500"},
		{newYork, "30 * * * *", "2026-11-01 00:45 -0400", "2026-11-01 01:30 -0400", "2026-11-01 01:30 -0500", "2026-11-01 02:30 -0500"},
		{newYork, "15,45 * * * *", "2026-11-01 01:20 -0400", "2026-11-01 01:45 -0400", "2026-11-01 01:15 -0500", "2026-11-01 01:45 -0500"},
		{newYork, "0 0 3 * MON", "2026-06-01 12:00 -0400", "2026-06-03 00:00 -0400", "2026-06-08 00:00 -0400"},
		{newYork, "0 0 29 2 *", "2096-03-01 00:00 -0500", "2104-02-29 00:00 -0500"},
		// If either day starts with *, both must match.
		{newYork, "0 0 1-7 * */7", "2026-06-01 12:00 -0400", "2026-06-07 00:00 -0400", "2026-07-05 00:00 -0400"},
		{newYork, "0 0 */10 * MON", "2026-06-01 12:00 -0400", "2026-08-31 00:00 -0400"},
		{newYork, "0 0 29 2 */7", "2088-03-01 00:00 -0500", "2128-02-29 00:00 -0500"},
		// These clocks skip midnight.
		{santiago, "0 0 * * *", "2024-09-07 12:00 -0400", "2024-09-08 01:00 -0300", "2024-09-09 00:00 -0300"},
		// These move by half an hour.
		{lordHowe, "0 9 * * *", "2024-04-06 12:00 +1100", "2024-04-07 09:00 +1030"},
		{lordHowe, "0 9 * * *", "2024-10-05 12:00 +1030", "2024-10-06 09:00 +1100"},
		{lordHowe, "45 1 * * *", "2024-10-05 12:00 +1030", "2024-10-06 01:45 +1030", "2024-10-07 01:45 +1100"},
	} {
		const layout = "2006-01-02 15:04 -0700"
		zone, err := time.LoadLocation(c[0])
		require.NoError(t, err)
		times, err := parseCalendar(c[1], zone)
		require.NoError(t, err)
		at, err := time.Parse(layout, c[2])
		require.NoError(t, err)
		for _, want := range c[3:] {
			at = times.after(at)
			assert.Equal(t, want, at.In(zone).Format(layout), c[:3])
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
				f.MustExec("UPDATE dblease_jobs_windows SET started = started - 3600000")
			}
			wait, err := f.queue.beat(t.Context(), f.DB, r.schedules[0])
			require.NoError(t, err)
			require.LessOrEqual(t, wait, time.Minute)
			require.True(t, r.schedules[0].coming.After(last), "it has moved on to a later time")
			if running {
				require.Equal(t, []Count{{Kind: "a", Due: 1}}, f.counts())
			} else {
				require.Empty(t, f.counts())
			}
		}
	})
}

func TestARunnerThatStartsMakesUpForTheLatestTime(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, pool.Config{URL: b.URL(t)})
		starts := func(ago time.Duration, hours string) (added int) {
			at := time.Now().UTC().Add(-ago)
			r := f.runner(Config{})
			require.NoError(t, echo(r, "a", nil).Cron(fmt.Sprint(at.Minute(), " ", cmp.Or(hours, fmt.Sprint(at.Hour())), " * * *"), nil, ""))
			for range 2 {
				_, err := f.queue.beat(t.Context(), f.DB, r.schedules[0])
				require.NoError(t, err)
				require.Zero(t, f.count("dblease_jobs"), "it is new, or has missed nothing")
				r.schedules[0].coming = time.Time{}
			}
			f.MustExec("UPDATE dblease_jobs_windows SET started = started - 3 * 86400000")
			for range 2 {
				r.schedules[0].coming = time.Time{}
				_, err := f.queue.beat(t.Context(), f.DB, r.schedules[0])
				require.NoError(t, err)
				added += f.count("dblease_jobs")
				f.MustExec("DELETE FROM dblease_jobs")
			}
			return added
		}
		require.Equal(t, 1, starts(10*time.Minute, ""))
		require.Equal(t, 1, starts(20*time.Minute, "*"))
		require.Zero(t, starts(70*time.Minute, ""))
	})
}

// Both processes have found the window not yet entered, and the first one's job has started before the second goes on.
func TestAWindowIsEnteredOnce(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		f := open(t, pool.Config{URL: b.URL(t)})
		r := f.runner(Config{})
		require.NoError(t, echo(r, "a", nil).Cron("* * * * *", nil, ""))
		for _, window := range []int64{120_000, 120_000, 60_000} {
			require.NoError(t, f.queue.(*databaseQueue).enter(t.Context(), r.schedules[0], window))
			f.MustExec("UPDATE dblease_jobs SET was_due = due")
		}
		require.Equal(t, 1, f.count("dblease_jobs"))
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
