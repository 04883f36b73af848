// Package catalog asks PostgreSQL what the names in a statement stand for, and judges the statement by the answers.
//
// It learns only about the objects that statements use. Each comes with a stamp, by which a later look can tell cheaply
// whether any of them has changed.
package catalog

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/dblease/dblease/internal/classify"
)

type kind uint8

const (
	relations kind = iota
	functions
	types
	operators
	schemas // there is one such object, which stands for the list of all schemas
	kinds
)

// key asks for objects by schema and name, or for one by its OID.
type key struct {
	kind         kind
	schema, name string
	oid          uint32
}

// entry is the answer for a key, which may be no object at all. It never changes.
type entry struct {
	objects []*object
	stamp   int64
}

// object is a relation, function, type or operator. The exported fields are as the queries name them.
type object struct {
	OID          uint32
	Schema, Name string
	Builtin      bool
	Trees        []string // expressions that run when it is read or called; see tree
	Calls        []uint32 // functions that do

	// Of a relation.
	Kind                string
	RowType             uint32
	Columns             []string
	Quantities          []string // the columns that hold times or numbers
	Children, Cascades  []uint32 // partitions and heirs; tables whose foreign keys act when it changes
	Unlogged            bool
	Hooked              bool     // it has a trigger or a rule
	Policies, Defaults  []string // expressions that run when it is written
	policies, fallbacks tree

	// Of a function. Its Defaults are those of its arguments.
	Language, Volatility, Source, Signature string
	Converts, Variadic, Generic             bool
	Args, Optional                          int
	FirstArg                                uint32
	Path                                    *string
	body                                    classify.Verdict

	// Of the list of all schemas.
	CachesIDs bool

	tree tree
}

// Catalog holds what has been learnt. The zero value is ready, and goroutines may share it.
type Catalog struct {
	// Parent, if it is set before the first use, supplies what this catalog lacks.
	Parent *Catalog

	mu      sync.RWMutex // guards entries
	entries map[key]entry
}

// Len returns how many names and objects are known.
func (c *Catalog) Len() int {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return len(c.entries)
}

func (c *Catalog) get(k key) (entry, bool) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	e, ok := c.entries[k]
	if !ok && c.Parent != nil {
		return c.Parent.get(k)
	}
	return e, ok
}

// put keeps any earlier answer, whose stamp must be there to show a change.
func (c *Catalog) put(found map[key]entry) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.entries == nil {
		c.entries = map[key]entry{}
	}
	for k, e := range found {
		if _, known := c.entries[k]; !known {
			c.entries[k] = e
		}
	}
}

// Adopt adds all that another catalog has learnt.
func (c *Catalog) Adopt(other *Catalog) { c.put(other.snapshot()) }

// Lasting returns the catalog without what it knows of a session's temporary objects.
func (c *Catalog) Lasting() *Catalog {
	entries := c.snapshot()
	temporary := func(schema string) bool { return strings.HasPrefix(schema, "pg_temp") }
	maps.DeleteFunc(entries, func(k key, e entry) bool {
		return temporary(k.schema) || len(e.objects) > 0 && temporary(e.objects[0].Schema)
	})
	return &Catalog{entries: entries}
}

func (c *Catalog) snapshot() map[key]entry {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return maps.Clone(c.entries)
}

// Changed reports whether anything that has been learnt is no longer so. It takes one round trip.
func (c *Catalog) Changed(ctx context.Context, pg *pgconn.PgConn) (bool, error) {
	known, sum := c.snapshot(), int64(0)
	for _, e := range known {
		sum += e.stamp
	}
	err := ask(ctx, pg, slices.Collect(maps.Keys(known)), stampQuery, func(_ []key, row [][]byte) error {
		stamp, err := strconv.ParseInt(string(row[0]), 10, 64)
		sum -= stamp
		return err
	})
	return sum != 0, err
}

// learn fetches the entries for some keys, in one round trip.
func (c *Catalog) learn(ctx context.Context, pg *pgconn.PgConn, keys []key) error {
	found := map[key]entry{}
	for i, k := range keys {
		k.schema = strings.Clone(k.schema)
		k.name = strings.Clone(k.name) // they may be parts of a huge statement
		keys[i] = k
		found[k] = entry{}
	}
	err := ask(ctx, pg, keys, objectQuery, func(asked []key, row [][]byte) error {
		var position int
		var stamp int64
		o := new(object)
		if err := errors.Join(json.Unmarshal(row[0], &position), json.Unmarshal(row[1], &stamp), json.Unmarshal(row[2], o)); err != nil {
			return err
		}
		o.digest()
		k := asked[position-1]
		found[k] = entry{append(found[k].objects, o), found[k].stamp + stamp}
		return nil
	})
	if err == nil {
		c.put(found)
	}
	return err
}

// digest replaces the object's long texts by what matters of them.
func (o *object) digest() {
	o.tree = readTrees(o.Trees)
	o.policies = readTrees(o.Policies)
	o.fallbacks = readTrees(o.Defaults)
	switch {
	case o.Language == "sql":
		o.body = classify.Body(o.Source)
	case o.Language == "plpgsql" && o.Volatility != "v":
		o.body = classify.StableBody(o.Source)
	}
	o.body.Schema = o.body.Schema || mentionsDDL.MatchString(o.Source)
	o.Trees = nil
	o.Policies = nil
	o.Defaults = nil
	o.Source = ""
}

var mentionsDDL = regexp.MustCompile(`(?i)\b(create|alter|drop)\s`)

// ask sends one query for each kind among the keys, all together.
func ask(ctx context.Context, pg *pgconn.PgConn, keys []key, query func(kind) string, each func([]key, [][]byte) error) error {
	var byKind [kinds][]key
	for _, k := range keys {
		byKind[k.kind] = append(byKind[k.kind], k)
	}
	var batch pgconn.Batch
	var sent [][]key
	// Compiling these queries would take far longer than running them. The setting is put back for the user's transaction.
	batch.ExecParams("SELECT pg_catalog.set_config('dblease.jit', pg_catalog.current_setting('jit'), true), "+
		"pg_catalog.set_config('jit', 'off', true)", nil, nil, nil, nil)
	for kind, keys := range byKind {
		if len(keys) > 0 {
			batch.ExecParams(query(keys[0].kind), arrays(keys), nil, nil, nil)
			sent = append(sent, byKind[kind])
		}
	}
	if len(sent) == 0 {
		return nil
	}
	batch.ExecParams("SELECT pg_catalog.set_config('jit', pg_catalog.current_setting('dblease.jit'), true)", nil, nil, nil, nil)
	results, err := pg.ExecBatch(ctx, &batch).ReadAll()
	for i := 0; err == nil && i < len(sent); i++ {
		for _, row := range results[i+1].Rows {
			err = cmp.Or(err, each(sent[i], row))
		}
	}
	return err
}

// arrays lays keys out as three parameters: their schemas, names and OIDs.
func arrays(keys []key) [][]byte {
	escape := strings.NewReplacer(`\`, `\\`, `"`, `\"`)
	params := make([][]byte, 3)
	for _, k := range keys {
		for i, text := range []string{k.schema, k.name, strconv.FormatUint(uint64(k.oid), 10)} {
			params[i] = append(append(append(params[i], `,"`...), escape.Replace(text)...), '"')
		}
	}
	for i := range params {
		params[i][0] = '{'
		params[i] = append(params[i], '}')
	}
	return params
}
