package main

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/dblease/dblease/internal/native"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
)

// mostDoubts bounds the list, since each tenant's schema may have its own copy of a function.
const mostDoubts = 50

const (
	// callsQuery gives a call of each of the database's own functions and procedures.
	callsQuery = `SELECT DISTINCT format('%I.%I', n.nspname, p.proname) AS name, format('SELECT %I.%I(%s)', n.nspname, p.proname,
			rtrim(repeat('NULL,', p.pronargs), ',')) AS text
		FROM pg_catalog.pg_proc p JOIN pg_catalog.pg_namespace n ON n.oid = p.pronamespace
		WHERE n.nspname !~ '^(pg_|information_schema$)' AND p.prorettype NOT IN ('trigger'::regtype, 'event_trigger'::regtype)
		AND NOT EXISTS (SELECT FROM pg_catalog.pg_depend d WHERE d.classid = 'pg_proc'::regclass AND d.objid = p.oid AND d.deptype = 'e')
		ORDER BY 1, 2`
	// writesQuery gives a script of every kind of write, for each table with a trigger. An UPDATE with no SET stands for any columns.
	writesQuery = `SELECT format('INSERT INTO %1$s; UPDATE %1$s; DELETE FROM %1$s; TRUNCATE %1$s', format('%I.%I', n.nspname, c.relname))
		FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
		WHERE c.relpersistence <> 't' AND c.oid IN (SELECT tgrelid FROM pg_catalog.pg_trigger WHERE NOT tgisinternal OR tgfoid >= 16384)
		ORDER BY 1`
)

// doubts asks the pool what it makes of the database's own functions and triggers. None is run.
func (c *checkup) doubts(ctx context.Context, db *lease.DB, p pool.Pool) error {
	var calls []struct{ Name, Text string }
	var writes []string
	if err := cmp.Or(db.SelectContext(ctx, &calls, callsQuery), db.SelectContext(ctx, &writes, writesQuery)); err != nil {
		return err
	}
	var lines []string
	for _, call := range calls {
		doubts, err := doubtsOf(ctx, p, call.Text)
		if err != nil {
			return err
		}
		for _, d := range doubts {
			if d.Trigger == "" {
				lines = append(lines, describe("A call of "+call.Name, d))
			}
		}
	}
	for _, write := range writes {
		doubts, err := doubtsOf(ctx, p, write)
		if err != nil {
			return err
		}
		for _, d := range doubts {
			if d.Trigger != "" {
				lines = append(lines, describe("A write that fires the trigger "+d.Trigger, d))
			}
		}
	}
	slices.Sort(lines)
	lines = slices.Compact(lines)
	for _, line := range lines[:min(len(lines), mostDoubts)] {
		c.advise("%s", line)
	}
	if len(lines) > mostDoubts {
		c.advise("%d more functions and triggers have such a cost.", len(lines)-mostDoubts)
	}
	return nil
}

func doubtsOf(ctx context.Context, p pool.Pool, text string) ([]native.Doubt, error) {
	slot, err := p.Slots().TakeOwn(ctx)
	if err != nil {
		return nil, err
	}
	defer p.Slots().ReturnOwn(slot)
	conn, err := p.Connect(ctx, slot, p.Slots().Now())
	if err != nil {
		return nil, err
	}
	defer conn.Release(false)
	statement, out := conn.Prepare(ctx, &pool.Request{SQL: text})
	if out.Err != nil {
		return nil, out.Err
	}
	return statement.Own.(native.Doubtful).Doubts(), nil
}

// describe says what some doubt costs a call or a write.
func describe(subject string, d native.Doubt) string {
	cost := "empties every cache, keeps reads off the replicas until they have it, and costs a reset of its connection"
	advice := ""
	switch {
	case d.Pins:
		cost = "keeps its connection to the end of the request, empties every cache and costs a reset"
	case d.OnlyState:
		cost = "costs a reset of its connection"
	}
	if d.Pins && !d.OnlyState {
		advice = " If it changes nothing, name it in Config.ReadOnlyFunctions."
	}
	return printable(fmt.Sprintf("%s %s, because %s %s.%s", subject, cost, d.What, d.Why, advice))
}

// printable escapes any control characters in the names of a text.
func printable(text string) string {
	quoted := strconv.Quote(text)
	return strings.ReplaceAll(quoted[1:len(quoted)-1], `\"`, `"`)
}
