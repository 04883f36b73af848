package catalog

import (
	"slices"

	"github.com/dblease/dblease/pool/postgres/internal/link"
)

const (
	stepSize     = 500 // entries, so that one step takes about 10 ms
	smallCatalog = 2 * stepSize
	pagesPerKey  = 2 // a summary reads this many pages of pg_attribute in the time that it takes to check one entry
)

// Small reports whether a check takes only a moment.
func (c *Catalog) Small() bool { return c.Len() <= smallCatalog }

// Check finds out whether anything that has been learnt is no longer so. It goes in short steps, which may use different
// connections.
//
// It compares each entry's stamp with the server's. With many entries it is cheaper to ask first for a summary of the whole
// schema, and to pass over the entries that were true at that same summary.
type Check struct {
	catalog      *Catalog
	due          []*entry
	needsSummary bool
	summary      uint64 // 0 if it has none

	Changed bool // it has found a change, which ends it
}

// Check starts a check of all that is known now. It has sent nothing yet.
func (c *Catalog) Check() *Check {
	return &Check{catalog: c, due: c.entries.Values(), needsSummary: c.forgot.Load() || c.summaryPays()}
}

func (c *Catalog) summaryPays() bool {
	e, known := c.get(key{kind: database})
	return !c.Small() && known && e.objects[0].Database.ColumnPages < pagesPerKey*c.Len()
}

// Finish takes steps until it has found a change or has checked everything.
func (k *Check) Finish(ask Asker) error {
	for !k.Changed && len(k.due) > 0 {
		if err := k.step(ask); err != nil {
			return err
		}
	}
	return nil
}

// step takes the next step, in one round trip.
func (k *Check) step(ask Asker) error {
	if k.needsSummary {
		return k.summarize(ask)
	}
	entries := k.due[:min(len(k.due), stepSize)]
	stamps := map[*entry]uint64{}
	err := askAbout(ask, entries, stampQuery, func(e *entry, row [][]byte) error {
		stamps[e] += hash(row[1])
		return nil
	})
	if err != nil {
		return err
	}
	k.Changed = slices.ContainsFunc(entries, func(e *entry) bool { return stamps[e] != e.stamp })
	if k.Changed {
		return nil
	}
	for _, e := range entries {
		e.heldAt.Store(k.summary)
	}
	k.due = k.due[len(entries):]
	if len(k.due) == 0 {
		k.catalog.summary.Store(k.summary)
	}
	return nil
}

func (k *Check) summarize(ask Asker) error {
	results, err := ask([]link.Step{{SQL: summaryQuery()}})
	if err != nil {
		return err
	}
	k.needsSummary = false
	k.summary = hash(results[0].Rows[0][0])
	// What has been forgotten cannot be checked by itself, so any change may concern it.
	k.Changed = k.catalog.forgot.Load() && k.summary != k.catalog.summary.Load()
	k.due = slices.DeleteFunc(k.due, func(e *entry) bool {
		return e.heldAt.Load() == k.summary && e.key.kind < access // the summary leaves out roles and sequences
	})
	return nil
}
