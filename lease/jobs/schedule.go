package jobs

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"strings"
	"time"

	cron "github.com/netresearch/go-cron"
)

// longestNap bounds the time between two looks at the clock, since this machine's may stop, as in a suspend.
const longestNap = time.Minute

// latestCatchUp is how long after a time of a Cron a runner that starts still makes up for it.
const latestCatchUp = time.Hour

// schedule is one call of Kind.Every or Kind.Cron.
type schedule struct {
	batch    batch  // of one job, whose key keeps a second copy from waiting
	name     string // the same in every process
	interval time.Duration
	calendar *calendar // nil for Every

	// These belong to the runner's loop.
	due    time.Time // when to call beat
	coming time.Time // the start of the next window, once beat has run
}

// Every adds a job once in each interval, for as long as the runner runs. It adds none while an earlier one still waits for
// its first run.
//
// On a database queue the windows are counted from 1970 in UTC, and all processes together add one job in each window
// during which any of them runs. On a process queue the first job comes one interval after the runner starts.
func (k *Kind[T]) Every(interval time.Duration, args T) {
	err := fmt.Errorf("dblease: the job %q recurs every %v; want 1ms or more", k.name, interval)
	if interval >= time.Millisecond {
		err = k.recur(&schedule{interval: interval}, fmt.Sprint("every ", interval), args)
	}
	_ = k.runner.change(func() error { return err }) // Run reports it
}

// Cron adds a job at the times that spec gives in five fields: the minute, the hour, the day of the month, the month and the
// day of the week. A nil zone means UTC. All processes on a database queue together add one job for each time. None is added
// while an earlier one still waits for its first run.
//
// On a database queue, a runner that starts makes up for the latest time that was missed, if that is under an hour old. A schedule that
// is new or changed has missed none.
//
// A time that is skipped when the clocks go forward runs later by as much as they moved, so 2:30 becomes 3:30. One that comes
// twice when they go back runs once, unless the hour field starts with *.
func (k *Kind[T]) Cron(spec string, zone *time.Location, args T) error {
	zone = cmp.Or(zone, time.UTC)
	c, err := parseCalendar(spec, zone)
	if err != nil {
		return fmt.Errorf("dblease: the schedule %q of the job %q is refused: %w", spec, k.name, err)
	}
	return k.recur(&schedule{calendar: c}, fmt.Sprint("at ", strings.Fields(spec), " in ", zone), args)
}

func (k *Kind[T]) recur(s *schedule, when string, args T) error {
	text, err := k.encode(args)
	err = cmp.Or(k.err, err)
	if err != nil {
		return err
	}
	s.name = fmt.Sprintf("%s %s with %x", k.name, when, sha256.Sum256([]byte(text)))
	s.batch = batch{kind: k.name, args: []string{text}, attempts: defaultAttempts, key: uniqueKey("", s.name)}
	return k.runner.change(func() error {
		k.runner.schedules = append(k.runner.schedules, s)
		return nil
	})
}

// window returns the start of the window that needs a job at this time, or zero if none does, and the start of the next.
func (s *schedule) window(now time.Time) (started, next time.Time) {
	if s.calendar == nil {
		started = time.UnixMilli(now.UnixMilli() - now.UnixMilli()%s.interval.Milliseconds())
		return started, started.Add(s.interval)
	}
	next = s.coming
	if next.IsZero() {
		next = s.calendar.after(now)
	}
	for !next.After(now) {
		started = next
		next = s.calendar.after(next)
	}
	return started, next
}

// resume makes a Cron that has just started go on from the last time that any runner has dealt with.
func (s *schedule) resume(last, now time.Time) {
	if s.calendar == nil || !s.coming.IsZero() {
		return
	}
	if now.Sub(last) > latestCatchUp {
		last = now.Add(-latestCatchUp)
	}
	s.coming = s.calendar.after(last)
}

// calendar is a parsed cron specification.
type calendar struct {
	times  cron.Schedule
	zone   *time.Location
	hourly bool // it goes by elapsed hours, so it also runs in an hour that is repeated
}

func parseCalendar(spec string, zone *time.Location) (*calendar, error) {
	fields := strings.Fields(spec)
	if len(fields) != 5 || strings.ContainsAny(spec, "=@") {
		return nil, errors.New("want five fields: the minute, hour, day of the month, month and day of the week")
	}
	options := cron.Minute | cron.Hour | cron.Dom | cron.Month | cron.Dow
	if fields[2][0] != '*' && fields[4][0] != '*' { // otherwise a day must match both, as in Unix cron
		options |= cron.DowOrDom
	}
	const longestGap = 41 // years; the longest until a 29th of February falls on the same day of the week, and one more
	times, err := cron.MustNewParser(options).WithMaxSearchYears(longestGap).Parse(spec)
	if err != nil {
		return nil, err
	}
	c := &calendar{times, zone, fields[1][0] == '*'}
	if c.after(time.Now()).IsZero() {
		return nil, errors.New("there is no such day")
	}
	return c, nil
}

// after returns the first of the times that is later than t, or zero if there is none. The parser sees only readings of the
// zone's clock, written as UTC, because it loses times where a clock changes at midnight or by other than an hour.
func (c *calendar) after(t time.Time) (first time.Time) {
	const day = 24 * time.Hour
	offset := func(at time.Time) time.Duration {
		_, seconds := at.In(c.zone).Zone()
		return time.Duration(seconds) * time.Second
	}
	offer := func(at time.Time) {
		if at.After(t) && (first.IsZero() || at.Before(first)) {
			first = at
		}
	}
	// Near a change of the clocks, a later reading may be an earlier time.
	reading := t.UTC().Add(min(offset(t.Add(-day)), offset(t.Add(day))))
	for {
		reading = c.times.Next(reading)
		was, will := offset(reading.Add(-day)), offset(reading.Add(day))
		if reading.IsZero() || !first.IsZero() && reading.Add(-max(was, will)).After(first) {
			return first
		}
		byOld, byNew := reading.Add(-was), reading.Add(-will)
		shownBefore, shownAfter := offset(byOld) == was, offset(byNew) == will
		if shownBefore || !shownAfter { // a reading that is skipped goes by the old offset
			offer(byOld)
		}
		if shownAfter && (!shownBefore || c.hourly) {
			offer(byNew)
		}
	}
}
